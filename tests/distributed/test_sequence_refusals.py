"""What sequence parallelism cannot split is refused by name, and tiles leave it as it is."""

import pytest
import torch
import torch.nn.functional as F
from harness import device, every_device, on_device
from harness.meshes import trains_like_one_process
from harness.models import VOCABULARY, llama, mlp, sgd
from harness.oracle import draw
from harness.sequences import family, tokens, with_labels
from torch import nn

import naught


class Mixer(nn.Module):
    """A layer whose `mix` is given it and (batch, length, 8) features."""

    def __init__(self, mix):
        super().__init__()
        self.mix, self.linear = mix, nn.Linear(8, 8)
        self.register_buffer("count", torch.zeros(()))

    def forward(self, x):
        return self.mix(self, self.linear(x))


class Residual(nn.Module):
    def __init__(self, mix):
        super().__init__()
        self.norm, self.mixer = nn.LayerNorm(8), Mixer(mix)

    def forward(self, x):
        return x + self.mixer(self.norm(x))


def model_with(mix):
    return nn.Sequential(nn.Embedding(VOCABULARY, 8), Residual(joined), Residual(mix), nn.Linear(8, VOCABULARY))


def next_token(model, generator, *_):
    ids = tokens(generator)
    return F.cross_entropy(model(ids)[:, :-1].flatten(0, 1), ids[:, 1:].flatten())


def heads(x):
    return x.unflatten(-1, (2, 4)).transpose(1, 2)


def with_positions(q, k, v):
    waves = torch.arange(q.shape[2], device=q.device)[:, None].cos()
    return F.scaled_dot_product_attention(q * waves, k, v, is_causal=True)


def joined(_, x):
    return naught.sequence_attention(with_positions, heads(x), heads(x), heads(x)).transpose(1, 2).flatten(2)


def capacity(_, x, most=None):
    expert = F.one_hot(x.argmax(-1), 8)
    return x * ((expert.cumsum(1) * expert).sum(-1, keepdim=True) <= (most or x.shape[1] // 4))


def keeps_a_loss(layer, x):
    layer.balance = x.softmax(-1).mean(1).square().sum()
    return x


def counts_tokens(layer, x):
    layer.count += x.shape[1]
    return x


MIXES = {
    "attention of its own": (lambda _, x: with_positions(*[heads(x)] * 3).transpose(1, 2).flatten(2), "positions"),
    "a recurrence": (lambda _, x: x.cumsum(1), "mixes positions"),
    "a mean": (lambda _, x: x + x.mean(1, keepdim=True), "mixes positions"),
    "a convolution that starts at zero": (lambda _, x: x + 0 * x.roll(1, 1), "mixes positions"),
    "a capacity": (capacity, "mixes positions"),
    "a large capacity": (lambda _, x: capacity(_, x, 4096), "running count"),
    "late positions": (lambda _, x: x + (torch.arange(x.shape[1], device=x.device) // 8192).float()[:, None], "counts"),
    "the length": (lambda _, x: x / x.shape[1], "length"),
    "stochastic depth": (lambda _, x: x * torch.rand(len(x), 1, 1, device=x.device), "random number"),
    "an auxiliary loss": (keeps_a_loss, "several tokens"),
    "a statistic": (counts_tokens, "several tokens"),
}


def complaints(job, build, loss):
    def run(rank):
        model = naught.shard(build(), sequence_parallel=2, device=device())[0]
        with pytest.raises(naught.UsageError) as caught:
            loss(model, draw(0, 0), rank)
        naught.close(model)
        return str(caught.value)

    first, second = job.run(run)
    assert first == second
    return first


@every_device
def test_a_users_model_joins_with_one_call_around_its_attention(ranks):
    trains_like_one_process(ranks(2), lambda: model_with(joined), sgd, next_token, sequence_parallel=2, sequence_tile=4)


@pytest.mark.parametrize("name", MIXES)
@every_device
def test_a_users_layer_that_sees_other_positions_is_refused(ranks, name):
    mix, reason = MIXES[name]
    complaint = complaints(ranks(2), lambda: model_with(mix), next_token)
    assert "cannot split 2.mixer, a Mixer" in complaint and reason in complaint


@pytest.mark.parametrize("name", ["a recurrence", "a mean", "a capacity", "the length", "attention of its own"])
def test_tiles_leave_such_a_layer_whole(ranks, name):
    trains_like_one_process(ranks(1), lambda: model_with(MIXES[name][0]), sgd, next_token, steps=1, sequence_tile=4)


@pytest.mark.halved
@pytest.mark.parametrize(
    ("build", "layer"),
    [
        (family("mamba", state_size=4), "backbone.layers.0.mixer"),
        (family("lfm2", layer_types=["full_attention", "conv"]), "model.layers.1.conv"),
        (family("bloom"), "transformer.h.0.self_attention"),
        (family("llama4_text", no_rope_layers=[1, 0], moe_layers=[], intermediate_size_mlp=8), "layers.1.self_attn"),
    ],
    ids=["state space", "convolution", "attention outside the interface", "temperature by position"],
)
def test_an_architecture_that_mixes_positions_is_refused_by_its_layers_name(ranks, build, layer):
    assert layer in complaints(ranks(2), build, with_labels)


def test_training_on_different_inputs_is_refused(ranks):
    complaint = complaints(ranks(2), lambda: llama(1), lambda model, _, rank: with_labels(model, draw(rank, 0)))
    assert "naught.data_rank" in complaint


def test_a_write_through_a_view_and_the_default_cache_are_refused(ranks):
    def write(model, generator, rank):
        logits = model(input_ids=tokens(generator)).logits
        logits[:, 1:].mul_(2)
        return logits.sum()

    assert "through a view" in complaints(ranks(2), lambda: llama(1), write)
    cache = lambda model, generator, _: model(input_ids=tokens(generator), use_cache=True).cache.layers  # noqa: E731
    assert "use_cache=True" in complaints(ranks(2), lambda: llama(1), cache)


def test_a_read_of_the_logits_by_one_rank_is_an_error_and_no_hang(fresh_ranks):
    def run(rank):
        model = naught.shard(llama(1), sequence_parallel=2)[0]
        output = model(input_ids=on_device(tokens(draw(0, 0))))
        with pytest.raises(naught.RankError, match="sequence group"):
            output.logits.tolist() if rank == 0 else naught.full_state_dict(model)

    fresh_ranks(2).run(run)


def test_a_model_without_blocks_is_refused():
    with pytest.raises(naught.ConfigError, match="sequence_tile divides the tokens of a model's blocks"):
        naught.shard(mlp(), sequence_tile=8)
