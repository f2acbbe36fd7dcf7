"""Tensor parallelism gives the results of one process."""

import pytest
import torch
import torch.nn.functional as F
import transformers
from harness import device, every_device, every_stage, on_device
from harness.meshes import play_on_mesh, runs_like_one_process, trains_like_one_process
from harness.models import VOCABULARY, Stack, adamw, gpt2, language, llama, regression, sgd
from harness.oracle import assert_same, draw, training
from torch import nn

import naught
from naught.train.models.gpt import GPT

PLAN = {"blocks.*.up": "colwise", "blocks.*.down": "rowwise"}
SIZES = {
    **{"vocab_size": VOCABULARY, "num_hidden_layers": 1, "hidden_size": 16, "intermediate_size": 12, "head_dim": 4},
    **{"num_attention_heads": 4, "num_key_value_heads": 2, "pad_token_id": 30, "bos_token_id": 0, "eos_token_id": 0},
}


def family(name, **overrides):
    config = transformers.AutoConfig.for_model(name, **SIZES | overrides)
    return lambda: transformers.AutoModelForCausalLM.from_config(config)


def tokens(generator):
    return on_device(torch.randint(VOCABULARY, (2, 9), generator=generator))


def own_loss(model, generator, *_):
    ids = tokens(generator)
    return F.cross_entropy(model(input_ids=ids).logits.flatten(0, 1), ids.flatten())


def chunked(model, generator, *_):
    ids = tokens(generator)
    labels = ids.roll(1, 1).masked_fill(ids < 4, -100)
    if isinstance(model, GPT):
        return naught.chunked_cross_entropy(
            model(ids * 7, logits=False), model.head, labels.where(labels < 0, labels * 7)
        )
    return naught.chunked_cross_entropy(model.model(input_ids=ids)[0], model.lm_head, labels)


@pytest.mark.halved
@every_stage
def test_llama_on_two_by_two_ranks_trains_like_one_process(ranks, stage):
    backend, optimizer = ["collective", "shared", "collective", "cuda"][stage], [sgd, adamw][stage % 2]
    fields = {"stage": stage, "backend": backend, "tensor_parallel": 2}
    trains_like_one_process(ranks(4), lambda: llama(2), optimizer, language, steps=3, micro_batches=2, **fields)


@pytest.mark.parametrize(
    ("build", "loss"),
    [
        (lambda: gpt2(2), language),
        (lambda: gpt2(1), own_loss),
        (lambda: llama(1, tie_word_embeddings=True, attention_bias=True, mlp_bias=True), chunked),
        (lambda: GPT(2, 64), chunked),
        (family("qwen3"), language),  # norms of queries and keys, whose gradients are partial
        (family("gemma2"), language),  # a scaled embedding, and capped logits
        (family("phi3"), language),  # fused layers, whose outputs are gathered
    ],
    ids=["gpt2", "gpt2's logits", "tied llama", "built-in", "qwen3", "gemma2", "phi3"],
)
@every_device
def test_a_models_own_plan_trains_like_one_process(ranks, build, loss):
    trains_like_one_process(ranks(2), build, sgd, loss, tensor_parallel=2)


@pytest.mark.parametrize("loss", [language, own_loss, chunked])
@every_device
def test_four_ranks_split_a_vocabulary_and_a_width_that_they_do_not_divide(ranks, loss):
    def build():
        return llama(1, num_key_value_heads=4, intermediate_size=27)

    trains_like_one_process(ranks(4), build, sgd, loss, tensor_parallel=4)


@every_device
def test_a_users_plan_trains_like_one_process_though_data_ranks_take_different_paths(ranks):
    def loss(model, generator, rank, step):
        return model(on_device(torch.randn(5, 7, generator=generator)), order=[[0, 1], [2, 0, 0]][rank]).square().mean()

    fields = {"tensor_parallel": 2, "tensor_plan": PLAN}
    trains_like_one_process(ranks(4), Stack, adamw, loss, micro_batches=lambda rank, step: 1 + rank, **fields)


def test_torchs_styles_make_a_plan_for_attention_that_counts_its_heads(ranks):
    from torch.distributed.tensor import Replicate
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel

    class Attention(nn.Module):
        def __init__(self):
            super().__init__()
            self.n_head, self.qkv, self.out, self.last = 2, nn.Linear(7, 24), nn.Linear(8, 5), nn.Linear(5, 3)

        def forward(self, x):
            q, k, v = (each.view(len(x), self.n_head, -1).transpose(0, 1) for each in self.qkv(x).chunk(3, -1))
            mixed = F.scaled_dot_product_attention(q, k, v).transpose(0, 1).flatten(1)
            return self.last(self.out(mixed)).logsumexp(-1, keepdim=True)

    plan = {"qkv": "qkv_colwise", "out": RowwiseParallel(), "last": ColwiseParallel(output_layouts=Replicate())}
    trains_like_one_process(ranks(2), Attention, sgd, regression, tensor_parallel=2, tensor_plan=plan)


@every_device
def test_lora_is_split_with_the_layers_that_it_adapts(ranks):
    def build():
        import peft

        config = peft.LoraConfig(
            task_type="CAUSAL_LM", r=3, target_modules=["q_proj", "o_proj"], init_lora_weights=False
        )
        return peft.get_peft_model(llama(1), config)

    trains_like_one_process(ranks(2), build, sgd, language, tensor_parallel=2)


@every_device
def test_an_inputs_gradient_is_whole_and_can_be_penalized(ranks):
    def loop(run):
        model = Stack(2)
        run.shard(model, sgd(model))
        x = torch.randn(5, 7, generator=draw(0, 0)).to(device()).requires_grad_()
        (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
        run.note("slope", slope)
        run.backward(model, slope.square().sum())
        run.note_gradients(model)

    runs_like_one_process(ranks(2), loop, tensor_parallel=2, tensor_plan=PLAN)


def test_a_loss_over_a_given_count_and_generation_are_those_of_one_process(ranks):
    def loop(run):
        model, ids = llama(1), tokens(draw(0, 0))
        run.shard(model)
        run.note("loss", model(input_ids=ids, labels=ids.masked_fill(ids < 9, -100), num_items_in_batch=7).loss)
        run.note("tuple", model(input_ids=ids, labels=ids, return_dict=False, use_cache=False)[1])
        run.note("logits", model.eval()(input_ids=ids, labels=ids).logits)
        run.note("sampled", model.generate(ids, max_new_tokens=3, do_sample=True))

    runs_like_one_process(ranks(2), loop, tensor_parallel=2)


def test_gradients_and_optimizer_state_from_before_shard_carry_over(ranks):
    def loop(run):
        model = Stack(1)
        optimizer = adamw(model)
        for step in range(2):
            loss = regression(model, draw(0, step))  # its graph outlives shard
            loss.backward()
            if not step:
                optimizer.step()
        run.shard(model, optimizer)
        run.backward(model, regression(model, draw(0, 2)))
        run.note_gradients(model)
        optimizer.step()
        run.note_weights(model)

    runs_like_one_process(ranks(2), loop, tensor_parallel=2, tensor_plan=PLAN)


@pytest.mark.parametrize("stage", [1, 3])
def test_weights_are_read_and_written_whole(ranks, stage):
    def check(rank):
        torch.manual_seed(rank)
        model, ids = gpt2(1).eval(), tokens(draw(0, 0))
        parameters = list(model.parameters())
        naught.shard(model, stage=stage, tensor_parallel=2, transport="collective")
        torch.manual_seed(0)
        first, other = gpt2(1), gpt2(1).eval()
        assert all(now is before for now, before in zip(model.parameters(), parameters, strict=True))
        assert [each.shape for each in parameters] == [each.shape for each in first.parameters()]
        torch.testing.assert_close(naught.full_state_dict(model), first.state_dict(), rtol=0, atol=0)
        assert bool(naught.full_state_dict(model, rank=3)) == (rank == 3)
        model.load_state_dict(other.state_dict())
        with naught.gathered(model), torch.no_grad():
            torch.testing.assert_close(model(ids).logits, other(ids).logits)
            for each in [other, model][: 1 + (rank == 1)]:
                each.transformer.h[0].attn.c_attn.weight[3].add_(1)
        torch.testing.assert_close(naught.full_state_dict(model), other.state_dict(), rtol=0, atol=0)
        for each in model, other:
            each(ids).logits.square().mean().backward()
        torch.testing.assert_close(naught.full_grad(model.lm_head.weight), other.lm_head.weight.grad)
        with pytest.raises(naught.UsageError, match=r"norm\(\) needs all of transformer.wte.weight"):
            model.lm_head.weight.norm()
        torch.testing.assert_close(model.state_dict(), naught.full_state_dict(model), check_device=False)
        naught.close(model)

    ranks(4).run(check)


def test_a_rank_holds_its_piece_and_the_copies_stay_the_same_to_the_last_bit(ranks):
    def train(rank):
        model = llama(2, hidden_size=32, intermediate_size=64)
        optimizer, whole = adamw(model), 4 * sum(each.numel() for each in model.parameters())
        naught.shard(model, optimizer, stage=0, tensor_parallel=2)
        # As a GPU's kernels may, each rank rounds in its own way.
        model.model.norm.weight.register_hook(lambda gradient: gradient * (1 + 1e-6 * rank))
        for step in range(3):
            language(model, draw(0, step)).backward()
            optimizer.step()
            optimizer.zero_grad()
        norms = [each.detach().clone() for name, each in model.named_parameters() if "norm" in name]
        share = naught.report(model).parameters / whole
        naught.close(model)
        return torch.cat(norms), share

    (first, share), (second, _) = ranks(2).run(train)
    assert torch.equal(first, second) and not torch.equal(first, torch.ones_like(first))
    assert 0.5 < share < 0.52


class Noisy(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down, self.masks = nn.Linear(7, 256), nn.Linear(256, 7), {"piece": [], "whole": []}

    def forward(self, x):
        inner = F.dropout(self.up(x))
        outer = F.dropout(self.down(inner), training=bool(len(self.masks["piece"]) >= 2))
        self.masks["piece"].append(inner == 0)
        self.masks["whole"].append(outer == 0)
        return outer


@every_device
def test_dropout_is_the_same_on_whole_activations_and_differs_on_pieces_whatever_the_seeds(ranks):
    def masks(rank):
        model, _ = naught.shard(Noisy(), tensor_parallel=2, tensor_plan={"up": "colwise", "down": "rowwise"})
        torch.manual_seed(rank)
        for _ in range(4):
            model(on_device(torch.ones(9, 7)))
        naught.close(model)
        return {kind: [tuple(mask.flatten().tolist()) for mask in made] for kind, made in model.masks.items()}

    results = ranks(4).run(masks)
    assert results[0]["whole"] == results[1]["whole"] != results[2]["whole"] == results[3]["whole"]
    assert results[0]["whole"][2] != results[0]["whole"][3]
    assert len({mask for result in results for mask in result["piece"]}) == 16


@every_device
def test_dropout_of_whole_activations_draws_the_masks_of_one_process(ranks):
    trains_like_one_process(ranks(2), lambda: GPT(2, 64, dropout=0.3), sgd, chunked, tensor_parallel=2)


@pytest.mark.parametrize("backend", ["late", "cuda"])
@pytest.mark.parametrize("offload", [None, "cpu", "disk"])
def test_partitioned_checkpoints_replay_dropout_and_change_nothing(ranks, offload, backend, tmp_path):
    loop = training(lambda: gpt2(2, resid_pdrop=0.2, attn_pdrop=0.2), sgd, language, steps=2)
    fields = {"recompute": True, "partition_activations": True, "offload_activations": offload}
    fields |= {"offload_folder": tmp_path} if offload == "disk" else {}
    _, plain = play_on_mesh(ranks(2), loop, backend, tensor_parallel=2)
    assert_same(play_on_mesh(ranks(2), loop, backend, tensor_parallel=2, **fields)[1], plain[0], tolerance=1e-7)


@pytest.mark.parametrize("size", [2, 4])
@every_device
def test_partitioned_checkpoints_take_one_tth_of_the_memory(ranks, size):
    def kept(rank, partition):
        fields = {"tensor_plan": PLAN, "recompute": True, "partition_activations": partition}
        model, _ = naught.shard(Stack(3, 32), tensor_parallel=size, **fields)
        model(on_device(torch.ones(128, 7))).sum().backward()
        report = naught.report(model)
        naught.close(model)
        return report.activations

    assert ranks(size).run(kept, False) == [size * each for each in ranks(size).run(kept, True)]


def test_a_checkpoint_that_is_a_piece_already_is_kept_as_it_is(ranks):
    def build():
        return nn.Sequential(nn.Linear(7, 12), nn.Sequential(nn.Tanh(), nn.Linear(12, 9)), nn.Linear(9, 1))

    fields = {"tensor_plan": {"0": "colwise", "1.1": "rowwise"}, "recompute": True, "partition_activations": True}
    trains_like_one_process(ranks(2), build, sgd, regression, tensor_parallel=2, **fields)
