"""`naught.deferred()` against the ordinary construction, bit for bit."""

import contextlib
import copy
import io
import random
import subprocess
import sys
import textwrap
from itertools import pairwise

import pytest
import torch
from harness import every_backend, on_device
from harness.oracle import OneRank, training
from torch import nn

import naught
from naught import ConfigError, UsageError, deferred
from naught.weights import fingerprint, recipe, settle, source_of


@pytest.fixture
def small_pieces(monkeypatch):
    """Makes tiny tensors span many pieces."""
    monkeypatch.setattr(recipe, "TILE", 64)


def read_in_ranges(tensor, cuts):
    source = source_of(tensor)
    if source is None:
        return tensor.detach().clone()
    bounds = sorted([0, tensor.numel(), *(cuts.randint(0, tensor.numel()) for _ in range(4))])
    parts = [source.read(start, stop).clone() for start, stop in pairwise(bounds)]
    assert all(part.dtype == tensor.dtype for part in parts)
    return torch.cat(parts).view(tensor.shape)


def assert_same_tensors(model, expected):
    cuts = random.Random(0)
    wanted = dict([*expected.named_parameters(), *expected.named_buffers()])
    found = dict([*model.named_parameters(), *model.named_buffers()])
    assert list(found) == list(wanted)
    for name, tensor in found.items():
        assert tensor.requires_grad == wanted[name].requires_grad, name
        value = read_in_ranges(tensor, cuts)
        assert value.dtype == wanted[name].dtype and torch.equal(value, wanted[name]), name


def assert_built_alike(build, afterwards=lambda model: None):
    torch.manual_seed(7)
    expected = build()
    afterwards(expected)
    state = torch.get_rng_state()
    torch.manual_seed(7)
    with deferred():
        model = build()
    afterwards(model)
    assert torch.equal(torch.get_rng_state(), state)
    assert_same_tensors(model, expected)
    assert torch.equal(torch.get_rng_state(), state)
    return model


def holding(*tensors):
    return nn.ParameterList(tensors)


def llama():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=50, pad_token_id=3, tie_word_embeddings=True, **sizes)
    return transformers.LlamaForCausalLM(config)


def gpt2():
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(vocab_size=50, n_embd=16, n_layer=2, n_head=2, n_positions=8)
    return transformers.GPT2LMHeadModel(config)


def lazy_linear():
    layer = nn.LazyLinear(5)
    layer(torch.zeros(1, 7))
    return layer


LAYERS = {
    "linear": lambda: nn.Linear(33, 17),
    "bf16": lambda: nn.Linear(33, 17, dtype=torch.bfloat16),
    "complex": lambda: nn.Linear(9, 17, dtype=torch.complex64),
    "bilinear": lambda: nn.Bilinear(5, 6, 7),
    "embedding": lambda: nn.Embedding(40, 9, padding_idx=11),
    "bag": lambda: nn.EmbeddingBag(40, 9, padding_idx=0),
    "convolutions": lambda: nn.Sequential(nn.Conv1d(4, 6, 3), nn.ConvTranspose2d(4, 6, 3), nn.Conv3d(2, 4, 3)),
    "channels_last": lambda: nn.Conv2d(4, 6, 3).to(memory_format=torch.channels_last),
    "norms": lambda: nn.Sequential(nn.BatchNorm2d(5), nn.LayerNorm(5), nn.GroupNorm(1, 5), nn.RMSNorm(5), nn.PReLU()),
    "recurrent": lambda: nn.ModuleList([nn.LSTM(5, 8, 2, proj_size=3), nn.GRU(5, 6), nn.RNNCell(3, 4)]),
    "attention": lambda: nn.MultiheadAttention(8, 2, add_bias_kv=True, kdim=5),
    "copied_layers": lambda: nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 12, batch_first=True), 3),
    "transformer": lambda: nn.Transformer(8, 2, 2, 2, 12, batch_first=True),
    "weight_norm": lambda: nn.utils.parametrizations.weight_norm(nn.Conv1d(4, 6, 3)),
    "spectral_norm": lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(9, 7)),
    "orthogonal": lambda: nn.utils.parametrizations.orthogonal(nn.Linear(9, 7)),
    "lazy": lazy_linear,
    "llama": llama,
    "gpt2": gpt2,
}


@pytest.mark.parametrize("layer", LAYERS)
def test_a_layer_gets_its_ordinary_weights_and_holds_none(small_pieces, layer):
    model = assert_built_alike(LAYERS[layer])
    assert all(source_of(parameter) is not None for parameter in model.parameters())


INITS = {
    **{
        name: getattr(nn.init, name)
        for name in (
            *("uniform_", "normal_", "ones_", "zeros_", "eye_", "orthogonal_", "trunc_normal_"),
            *("xavier_uniform_", "xavier_normal_", "kaiming_uniform_", "kaiming_normal_"),
        )
    },
    "constant_": lambda w: nn.init.constant_(w, 0.3),
    "sparse_": lambda w: nn.init.sparse_(w, 0.4),
    "dirac_": lambda w: nn.init.dirac_(w.view(19, 3, 9)),
    "narrow_trunc_normal_": lambda w: nn.init.trunc_normal_(w, a=0.0, b=0.5),
    "wide_orthogonal_": lambda w: nn.init.orthogonal_(w.t()),
    "own_generator": lambda w: nn.init.normal_(w, generator=torch.Generator().manual_seed(5)),
    "inverse_cdf": lambda w: w.data.uniform_(-0.9, 0.9).erfinv_().mul_(0.3).add_(1).clamp_(0.8, 1.2),
    "columns": lambda w: (w.data[:, ::2].normal_(), w.data[:, 1::2].fill_(2)),
    "rows": lambda w: [row.normal_(index) for index, row in enumerate(w.data)],
    "by_its_own_norm": lambda w: w.data.normal_().div_(w.norm().item()),
    "masked": lambda w: w.data.normal_().masked_fill_(torch.rand(19, 27) < 0.5, 0),
    "indexed": lambda w: w.data.zero_().index_put_((torch.randperm(19)[:4],), torch.randn(4, 27)),
    "by_nonzero": lambda w: w.data.normal_().add_((w > 0).nonzero().float().mean()),
    "assigned": lambda w: setattr(w, "data", torch.randn(27, 19).t() * 0.1),
    "from_a_list": lambda w: w.data.copy_(torch.tensor(torch.rand(27).tolist())),
    "from_scalars": lambda w: w.data.copy_(torch.tensor(list(torch.rand(27)))),
    "from_numpy": lambda w: w.data.copy_(torch.from_numpy(torch.rand(19, 27).numpy() * 2)),
    "low_rank": lambda w: w.data.copy_(torch.randn(19, 2) @ torch.randn(2, 27)),
    "joined": lambda w: w.data.copy_(torch.cat([torch.randn(19, 20), torch.ones(19, 7)], dim=-1)),
    "bernoulli": lambda w: w.data.bernoulli_(0.3).mul_(torch.empty(27).exponential_()),
    "out": lambda w: torch.mul(torch.rand(19, 27), 3, out=w.data),
    "by_type": lambda w: w.data.copy_(w.new(19, 27).normal_().type(torch.DoubleTensor).type_as(w) * w.new([2])),
    "by_index_list": lambda w: w.data.zero_().__setitem__([1, 4], torch.as_tensor(torch.rand(27))),
    "bits": lambda w: w.data.normal_().view(torch.int32).bitwise_and_(-256),
}


@pytest.mark.parametrize("init", INITS)
def test_an_initializer_gives_its_ordinary_numbers(small_pieces, init):
    def build():
        model = holding(torch.empty(19, 27))
        INITS[init](model[0])
        return model.append(torch.randn(3))

    assert source_of(assert_built_alike(build)[0]) is not None


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16, torch.float16])
def test_draws_are_exact_at_every_length_around_a_piece(small_pieces, dtype):
    lengths = (1, 15, 16, 17, 63, 64, 65, 79, 80, 81, 128, 143, 200)
    assert_built_alike(lambda: holding(*(draw(n, dtype=dtype) for n in lengths for draw in (torch.randn, torch.rand))))


def test_draws_are_exact_with_pieces_of_the_real_size():
    assert_built_alike(lambda: holding(torch.randn(2 * recipe.TILE + 5) * 0.02, torch.rand(recipe.TILE + 100)))


@pytest.mark.parametrize("seed", range(25))
def test_a_random_program_of_views_and_writes_gives_its_ordinary_result(small_pieces, seed):
    def build():
        dice = random.Random(seed)
        tensors = [torch.randn(12, 12), torch.rand(12, 12)]
        views = [lambda t: t, torch.t, lambda t: t[2:8], lambda t: t[:, 3:9], lambda t: t[::2], lambda t: t[5]]
        makers = [
            lambda a, b: a.clone(),
            lambda a, b: a.detach(),
            lambda a, b: a.t(),
            lambda a, b: a * b - 0.3,
            lambda a, b: a.sin().add(b, alpha=0.7),
            lambda a, b: a.bfloat16().float(),
            lambda a, b: copy.deepcopy(a),
            lambda a, b: torch.cat([a[:, :5], b[:, 5:]], 1),
            lambda a, b: torch.stack([a[:6], b[6:]], 1).view(12, 12),
        ]
        writes = [
            lambda a, b: a.normal_(),
            lambda a, b: a.zero_(),
            lambda a, b: a.mul_(1.7),
            lambda a, b: a.copy_(b.clone()),
            lambda a, b: a.add_(b.clone()).tanh_(),
        ]
        for _ in range(25):
            a, b, view = dice.choice(tensors), dice.choice(tensors), dice.choice(views)
            if dice.random() < 0.4:
                tensors.append(dice.choice(makers)(a, b))
            else:
                dice.choice(writes)(view(a), view(b))
        return holding(*tensors)

    assert_built_alike(build)


def test_a_write_to_a_copy_leaves_the_original_alone():
    def build():
        first = torch.randn(6, 6)
        second = copy.deepcopy(first)
        second.t().addmm_(first, first)
        return holding(first, second)

    assert_built_alike(build)


def test_a_chain_of_thousands_of_writes_is_replayed():
    def build():
        weight = torch.zeros(1200, 2)
        for row in range(1200):
            weight[row, 0] = row
        return holding(weight)

    assert_built_alike(build)


def test_the_legacy_constructors_and_the_default_dtype_count():
    def build():
        torch.set_default_dtype(torch.float64)
        try:
            return holding(torch.Tensor(3, 4).normal_(), torch.FloatTensor(5).fill_(2), torch.arange(5) / 3)
        finally:
            torch.set_default_dtype(torch.float32)

    assert_built_alike(build)


def test_a_trial_forward_pass_in_a_constructor_counts():
    def build():
        features = nn.Sequential(nn.Conv2d(1, 3, 3), nn.BatchNorm2d(3), nn.Dropout(), nn.Flatten())
        return features.append(nn.Linear(features(torch.ones(2, 1, 6, 6)).shape[1], 2))

    assert_built_alike(build)


def test_buffers_and_plain_attributes_are_ordinary_after_the_block():
    with deferred():
        model = nn.BatchNorm1d(4)
        model.mask = torch.ones(3, 3).tril()
        model.row = model.mask[1]
        model.register_buffer("scratch", torch.empty(4))
    assert {type(tensor) for tensor in (model.mask, model.row, *model.buffers())} == {torch.Tensor}
    model.mask.mul_(2)
    assert model.row.tolist() == [2, 2, 0]
    assert model.scratch.tolist() == [0] * 4


CHANGES = {
    "cast": lambda model: model.to(torch.bfloat16),
    "freeze": lambda model: model.requires_grad_(False),
    "tie": lambda model: model.tie_weights(),
    "reinitialize": lambda model: nn.init.orthogonal_(model.lm_head.weight),
    "resize": lambda model: model.resize_token_embeddings(60),
    "load": lambda model: model.load_state_dict(llama().state_dict()),
    "assign": lambda model: setattr(model.model.norm.weight, "data", torch.rand(16)),
    "copy": lambda model: setattr(model, "twin", copy.deepcopy(model.model.layers[0])),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_after_the_block_counts(small_pieces, change):
    model = assert_built_alike(llama, CHANGES[change])
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert source_of(model.model.layers[0].mlp.up_proj.weight) is not None


def test_an_ordinary_parameter_can_take_deferred_data():
    def add_head(model):
        model.append(nn.Linear(4, 4))
        model[1].weight.data = model[0].weight.data.clone()
        model[1].weight.data[0].mul_(2)
        model.append(copy.deepcopy(model[1])).double()

    model = assert_built_alike(lambda: nn.Sequential(nn.Linear(4, 4)), add_head)
    with pytest.raises(UsageError, match=r"naught\.shard"):
        model[1](torch.ones(4))


@pytest.mark.parametrize("inside", [False, True])
def test_an_optimizer_allocates_no_state(inside):
    with deferred():
        model = nn.Linear(4, 4)
        optimizer = torch.optim.Adagrad(model.parameters(), initial_accumulator_value=0.5) if inside else None
    optimizer = optimizer or torch.optim.Adagrad(model.parameters(), initial_accumulator_value=0.5)
    assert source_of(optimizer.state[model.weight]["sum"]).read(0, 16).tolist() == [0.5] * 16


def test_settling_keeps_the_object_its_attributes_and_its_hooks():
    with deferred():
        model = nn.LSTM(3, 3)
    weight, seen = model.weight_ih_l0, []
    weight.no_decay = True
    weight.register_hook(seen.append)
    for parameter in model.parameters():
        settle(parameter, torch.ones(parameter.shape, dtype=torch.float64))
    assert model.weight_ih_l0 is weight and type(weight) is nn.Parameter and source_of(weight) is None
    assert vars(weight) == {"no_decay": True}
    model(torch.ones(2, 3, dtype=torch.float64))[0].sum().backward()
    assert len(seen) == 1 and torch.equal(seen[0], weight.grad)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_running_a_deferred_model_without_shard_is_refused(mode):
    with deferred():
        model = nn.Sequential(nn.Linear(4, 4))
    with mode(), pytest.raises(UsageError, match=r"This Linear cannot run.*naught\.shard"):
        model(torch.ones(2, 4))


def test_saving_a_deferred_model_is_refused_but_looking_at_it_is_not():
    with deferred():
        model = nn.LayerNorm(4)
    with pytest.raises(UsageError, match="cannot be saved"):
        torch.save(model.state_dict(), io.BytesIO())
    with pytest.raises(UsageError, match="sent to another process"):
        model.share_memory()
    assert "Deferred(shape=(4,)" in repr(model.weight)
    assert model.weight.sum().item() == 4


@pytest.mark.parametrize(
    ("touch", "count"),
    [(lambda w: w, 12), (lambda w: w.mul_(0), 12), (lambda w: w[:2].zero_(), 4), (lambda w: w[:, 1:].normal_(), 3)],
)
def test_uninitialized_memory_is_refused(touch, count):
    with deferred():
        weight = nn.Parameter(torch.empty(3, 4))
        touch(weight.data)
    with pytest.raises(ConfigError, match=f"{count} of its 12 elements are uninitialized"):
        source_of(weight)


def test_a_meta_tensor_is_refused_but_one_that_was_initialized_later_is_not():
    def build():
        model = nn.Linear(5, 5, device="meta").to_empty(device="cpu")
        model.reset_parameters()
        return model

    assert source_of(assert_built_alike(build).weight) is not None
    with deferred():
        model = nn.Linear(5, 5, device="meta")
    with pytest.raises(ConfigError, match="meta device"):
        source_of(model.weight)


def test_a_subclass_of_parameter_is_refused_by_name():
    class Expert(nn.Parameter):
        pass

    with pytest.raises(ConfigError, match="Expert is a subclass"), deferred():
        Expert(torch.ones(3))


def test_a_failed_block_ends_and_blocks_nest():
    with pytest.raises(RuntimeError, match="shape"), deferred():
        torch.ones(3).view(2, 2)
    assert type(torch.ones(1)) is torch.Tensor
    with deferred():
        with deferred():
            first = nn.Linear(2, 2)
        second = nn.Linear(2, 2)
    assert source_of(first.weight) and source_of(second.weight)


def test_fingerprints_agree_exactly_when_the_values_do():
    def prints(seed):
        torch.manual_seed(seed)
        with deferred():
            model = holding(torch.randn(4), torch.empty(4).exponential_(), torch.ones(4))
        return [fingerprint(source_of(parameter)) for parameter in model]

    assert prints(0) == prints(0)
    assert [a == b for a, b in zip(prints(0), prints(1), strict=True)] == [False, False, True]


def next_token_loss(model, generator, rank, step):
    tokens = on_device(torch.randint(50, (2, 6), generator=generator))
    return model(tokens, labels=tokens).loss


def trainable(model):
    return [parameter for parameter in model.parameters() if parameter.requires_grad]


def ordinary_against_deferred(build, optimizer=lambda model: torch.optim.SGD(trainable(model), lr=0.1)):
    """A loop in which `build(sharded)` may differ between the ranks and the oracle."""
    return lambda run: training(lambda: build(isinstance(run, OneRank)), optimizer, next_token_loss, steps=2)(run)


def built(build, sharded):
    with deferred() if sharded else contextlib.nullcontext():
        return build().eval()


@pytest.mark.parametrize(("stage", "backend"), [(0, "collective"), (1, "shared"), (2, "cuda"), (3, "collective")])
def test_a_deferred_model_trains_like_the_ordinary_one(ranks, stage, backend):
    loop = ordinary_against_deferred(lambda sharded: built(llama, sharded))
    ranks(3).runs_like_one_process(loop, stage=stage, backend=backend)


class Anchored(torch.optim.Optimizer):
    """Makes its state at construction, from the parameters' values."""

    def __init__(self, model):
        super().__init__(model.parameters(), {"lr": 0.1})
        for parameter in model.parameters():
            self.state[parameter] = {"anchor": parameter.detach() * 0.5, "step": parameter.new_zeros(())}

    @torch.no_grad()
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            state = self.state[parameter]
            assert {type(value) for value in state.values()} == {torch.Tensor}
            parameter -= 0.1 * (parameter.grad + state["anchor"]) / state["step"].add_(1)


def adagrad(model):
    return torch.optim.Adagrad(model.parameters(), lr=0.1, initial_accumulator_value=0.3)


@pytest.mark.parametrize(("optimizer", "elementwise"), [(adagrad, None), (Anchored, True), (Anchored, False)])
def test_an_optimizer_keeps_the_state_that_it_made_for_deferred_parameters(ranks, optimizer, elementwise):
    loop = ordinary_against_deferred(lambda sharded: built(gpt2, sharded), optimizer)
    ranks(3).runs_like_one_process(loop, elementwise=elementwise)


@every_backend
@pytest.mark.parametrize("same_seed", [True, False])
@pytest.mark.parametrize(("size", "stage", "precision"), [(1, 3, None), (2, 1, "bf16"), (3, 3, None)])
def test_shard_creates_rank_zeros_weights_exactly(ranks, size, stage, precision, same_seed, backend):
    def build():
        model = nn.ModuleList([nn.Embedding(30, 7, padding_idx=4), nn.LSTM(5, 7), nn.Linear(19, 27), nn.BatchNorm1d(3)])
        nn.init.trunc_normal_(model[2].weight)
        nn.init.orthogonal_(model[1].weight_hh_l0)
        model[3].running_mean.normal_()
        return model

    def weights(rank):
        torch.manual_seed(0 if same_seed else rank)
        model = built(build, sharded=True)
        state = torch.get_rng_state()
        naught.shard(
            model, stage=stage, precision=precision, transport="shared" if backend == "shared" else "collective"
        )
        assert torch.equal(torch.get_rng_state(), state)
        found = naught.full_state_dict(model)
        naught.close(model)
        return found

    torch.manual_seed(0)
    expected = build().state_dict()
    for found in ranks(size).run(weights, backend=backend):
        torch.testing.assert_close(found, expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda model: model.register_parameter("gain", nn.Parameter(torch.empty(3))), "gain cannot.*uninitialized"),
        (lambda model: model.register_parameter("row", nn.Parameter(model.weight[1])), "weight and row.*same memory"),
        (lambda model: model.register_parameter("wave", nn.Parameter(torch.ones(2) * 1j)), "wave is a torch.complex"),
    ],
)
def test_shard_names_a_deferred_parameter_that_it_cannot_take(spoil, message):
    with deferred():
        model = nn.Linear(3, 3)
        spoil(model)
    with pytest.raises(ConfigError, match=message):
        naught.shard(model)


def test_shard_inside_the_block_is_refused():
    with deferred(), pytest.raises(UsageError, match="End the block first"):
        naught.shard(nn.Linear(3, 3))


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak memory from /proc")
def test_building_and_reading_take_pieces_of_memory_not_tensors():
    script = """
        import re, torch
        from naught.weights import deferred, source_of

        def peak():
            return int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) // 1024

        def build_and_read(rows):
            with deferred():
                table = torch.nn.Embedding(rows, 1024, padding_idx=1)
                table.weight.data.mul_(0.02)
                layers = [torch.nn.Linear(1024, 1024) for _ in range(rows // 1024)]
            source = source_of(table.to(torch.bfloat16).weight)
            for start in range(0, rows * 1024, 1 << 20):
                source.read(start, start + (1 << 20))

        build_and_read(1024)
        before = peak()
        build_and_read(64 * 1024)
        print(peak() - before)
    """
    result = subprocess.run([sys.executable, "-c", textwrap.dedent(script)], capture_output=True, text=True, check=True)
    assert int(result.stdout) < 100  # Of a table of 256 MB, and as much again in layers.
