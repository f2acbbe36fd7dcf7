"""Sequence parallelism with naught's other features, and with the habits of training loops."""

from unittest import mock

import peft
import pytest
import safetensors.torch
import torch
import torch.distributed as dist
import torch.nn.functional as F
from harness import device, every_device, on_device
from harness.meshes import trains_like_one_process
from harness.models import llama, sgd
from harness.oracle import draw
from harness.pipelines import language_loss, pipeline_trains_like_one_process
from harness.sequences import family, packed, padded, tokens, with_labels
from torch.utils.checkpoint import checkpoint
from train_cases import assert_matches_plain_run, prepare, run_job, tiny, write_records

import naught
from naught import private
from naught.train.models.gpt import GPT

MIXTURE = family("mixtral", num_local_experts=4, num_experts_per_tok=2)


def batch(generator):
    ids = tokens(generator, int(torch.randint(9, 12, (), generator=generator)))
    mask = torch.ones_like(ids)
    mask[0, -2:] = 0
    return {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(mask == 0, -100)}


@pytest.mark.parametrize(
    ("size", "build", "fields"),
    [
        (2, family("llama"), {"recompute": True, "offload_activations": "cpu", "sequence_tile": 4}),
        (2, family("llama"), {"offload_parameters": "cpu", "offload_optimizer": "cpu", "sequence_tile": 4}),
        (4, family("llama"), {"round_size": 2, "recompute": True, "sequence_tile": 4, "micro_batches": [3, 1]}),
        (4, family("llama"), {"replicas": 2, "stage": 2}),
        (4, family("llama"), {"tensor_parallel": 2, "recompute": True, "partition_activations": True}),
        (4, family("llama"), {"tensor_parallel": 2, "sequence_tile": 4, "stage": 1}),
        (4, family("llama"), {"pipeline_parallel": 2, "recompute": True, "sequence_tile": 4}),
        (4, MIXTURE, {"expert_parallel": 4, "recompute": True, "sequence_tile": 4, "micro_batches": [1, 2]}),
        (2, family("llama"), {"precision": "bf16", "tolerance": 0.03, "steps": 1, "sequence_tile": 4}),
        (2, family("llama"), {"precision": "fp16", "loss_scale": 64.0, "tolerance": 0.01, "steps": 1}),
    ],
    ids=["recompute", "offload", "rounds", "replicas", "partition", "tensor", "pipeline", "experts", "bf16", "fp16"],
)
@pytest.mark.parametrize("backend", ["collective", pytest.param("cuda", marks=pytest.mark.slow)])
def test_it_combines_with(ranks, size, build, fields, backend):
    fields = {"pipeline_parallel": 1, "sequence_parallel": 2, "micro_batches": 2} | fields
    pipeline_trains_like_one_process(ranks(size), build, language_loss, batch, backend=backend, **fields)


@pytest.mark.slow
@pytest.mark.parametrize("fields", [{"micro_batches": [3, 1], "schedule": "breadth-first"}, {"tensor_parallel": 2}])
def test_a_pipeline_of_eight_ranks_splits_its_sequences(ranks, fields):
    pipeline_trains_like_one_process(ranks(8), family("llama"), language_loss, batch, sequence_parallel=2, **fields)


def checkpointed(reentrant, lora=False):
    def build():
        model = llama(2, initializer_range=0.2)
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        adapters = peft.LoraConfig(r=2, target_modules=["q_proj", "up_proj", "lm_head"], init_lora_weights=False)
        return peft.get_peft_model(model, adapters) if lora else model

    return build


def around_blocks(reentrant):
    def loss(model, generator, *_):
        ids = tokens(generator)
        x, (cos, sin) = model.embedding(ids), on_device(torch.randn(2, ids.shape[1], 32, generator=generator))
        for block in model.blocks:
            x = checkpoint(block, x, cos, sin, None, use_reentrant=reentrant)
        return F.cross_entropy(model.head(x).transpose(1, 2), ids)

    return loss


class Squared(torch.autograd.Function):
    @staticmethod
    def forward(ctx, values):
        ctx.save_for_backward(values)
        return values.square().mean()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * 2 * ctx.saved_tensors[0] / ctx.saved_tensors[0].numel()


def own_function(model, generator, *_):
    output = model(input_ids=tokens(generator), output_hidden_states=True)
    return Squared.apply(output.logits[:, 1:]) + Squared.apply(output.hidden_states[-1])


def saliency(model, generator, *_):
    embedded = on_device(torch.randn(2, 9, 16, generator=generator)).requires_grad_()
    loss = model(inputs_embeds=embedded, labels=tokens(generator, 9)).loss
    return loss + torch.autograd.grad(loss, embedded, retain_graph=True)[0].abs().sum()


@pytest.mark.halved
@pytest.mark.parametrize(
    ("build", "loss"),
    [
        (checkpointed(False), padded),
        (checkpointed(True, lora=True), with_labels),
        (lambda: GPT(2, 64), around_blocks(False)),
        (lambda: GPT(2, 64), around_blocks(True)),
        (family("llama"), own_function),
        (family("llama"), saliency),
    ],
    ids=["checkpointing", "reentrant with LoRA", "own checkpoints", "own reentrant ones", "function", "input gradient"],
)
def test_a_loops_own_autograd_gives_the_gradients_of_one_process(ranks, build, loss):
    trains_like_one_process(ranks(2), build, sgd, loss, steps=1, sequence_parallel=2, sequence_tile=8)


def small_masks(pairs=50):
    return mock.patch("naught.sequence.masks.most_pairs", lambda device: pairs)


def in_small_tiles(loss):
    def tiled(*args):
        with small_masks():
            return loss(*args)

    return tiled


@pytest.mark.parametrize("size", [1, 2])
@pytest.mark.parametrize("loss", [with_labels, padded, packed])
@pytest.mark.parametrize(
    "build",
    [
        family("llama"),
        family("mistral", sliding_window=4),
        family("gpt_oss", num_local_experts=2, num_experts_per_tok=1, sliding_window=4),
    ],
    ids=["causal", "window", "eager with sinks"],
)
@every_device
def test_tiled_masks_and_layers_train_like_one_process(ranks, size, loss, build):
    fields = {"sequence_parallel": size, "sequence_tile": 8, "steps": 1}
    trains_like_one_process(ranks(size), build, sgd, in_small_tiles(loss), **fields)


def test_no_rank_makes_a_whole_mask_or_all_its_logits(ranks):
    length, width, classes = 1024, 64, 512
    build = family("mistral", sliding_window=64, hidden_size=width, vocab_size=classes, num_hidden_layers=1)

    def largest(rank):
        model, sizes = naught.shard(build(), sequence_parallel=2)[0], [0]
        ids, positions = torch.ones(1, length, dtype=torch.long), torch.arange(length)[None] % 300

        def note(operator, args, kwargs):
            result = operator(*args, **kwargs)
            if type(result) is torch.Tensor and not result.is_meta and result.dtype is not torch.uint8:
                sizes.append(min(result.numel(), result.untyped_storage().nbytes()))
            return result

        model(input_ids=ids, labels=ids)  # the probe
        with small_masks(2**14), private.dispatch_mode(note):
            model(input_ids=ids, position_ids=positions, labels=ids, use_cache=False).loss.backward()
        naught.close(model)
        return max(sizes)

    assert max(ranks(2).run(largest)) <= length * classes // 4  # half of a rank's logits, an eighth of the mask


@every_device
def test_the_parts_of_a_sequence_get_different_dropout_masks_and_recompute_draws_them_again(ranks):
    def run(rank, recompute):
        torch.manual_seed(0)
        model, masks = GPT(1, 64, dropout=0.5), []
        naught.shard(model, sequence_parallel=2, recompute=recompute, device=device())
        model.blocks[0].dropout.register_forward_hook(lambda *call: masks.append(call[-1].detach() == 0))
        torch.manual_seed(rank)
        outside = F.dropout(model(on_device(torch.ones(1, 8, dtype=torch.long))), 0.5)
        outside.square().mean().backward()
        result = masks[0], (outside == 0).cpu(), naught.full_grad(model.head.weight)
        naught.close(model)
        return result

    (first, outside, gradient), (second, seen, _) = ranks(2).run(run, False)
    assert not torch.equal(first, second)
    assert torch.equal(outside, seen) and not torch.equal(outside[:, :4], outside[:, 4:])
    torch.testing.assert_close(ranks(2).run(run, True)[0][2], gradient)


@pytest.mark.parametrize("stage", [1, 3])
def test_generation_is_the_same_on_all_ranks_and_one_rank_may_evaluate_alone(ranks, stage):
    def run(rank):
        torch.manual_seed(0)
        model, plain, ids = family("llama")(), family("llama")(), tokens(draw(0, 0))
        plain.load_state_dict(model.state_dict())
        naught.shard(model, sequence_parallel=2, stage=stage, transport="collective")
        torch.manual_seed(rank)
        sampled = model.generate(ids, do_sample=True, min_new_tokens=4, max_new_tokens=4)
        for then in dist.barrier, lambda: model(input_ids=ids, labels=ids).loss.backward():
            if rank == 1:
                assert torch.equal(model.generate(ids, max_new_tokens=3), plain.generate(ids, max_new_tokens=3))
            then()
        with torch.no_grad():
            own = tokens(draw(rank, 1))
            torch.testing.assert_close(model(input_ids=own).logits, plain(input_ids=own).logits)
        naught.close(model)
        return sampled

    assert torch.equal(*ranks(2).run(run))


@pytest.mark.slow
def test_a_checkpoint_moves_between_meshes_and_exports_the_original_model(ranks, tmp_path):
    def stepped(model, optimizer, step, share=slice(None)):
        losses = [with_labels(model, draw(0, step, micro)) for micro in range(2)[share]]
        (sum(losses) / len(losses)).backward()
        optimizer.step()
        optimizer.zero_grad()

    def built(seed):
        torch.manual_seed(seed)
        model = llama(1)
        return model, sgd(model)

    def go_on(rank, step, fields):
        model, optimizer = naught.shard(*built(step), **fields)
        step and naught.load(tmp_path / "saved", model, optimizer)
        stepped(model, optimizer, step, slice(naught.data_rank(model), None, naught.data_size(model)))
        naught.save(tmp_path / "saved", model, optimizer)
        naught.export(tmp_path / "exported", model)
        naught.close(model)

    oracle, plain = built(0)
    for step, (size, parts) in enumerate([(4, 2), (2, 1), (2, 2)]):
        ranks(size).run(go_on, step, {"sequence_parallel": parts})
        stepped(oracle, plain, step)
    exported = safetensors.torch.load_file(tmp_path / "exported/model.safetensors")
    torch.testing.assert_close(exported, dict(oracle.state_dict()), rtol=1e-5, atol=1e-5)


def test_naught_train_packs_examples_into_shared_sequences(ranks, tmp_path):
    data = write_records(tmp_path, [{"text": "the quick brown fox"[: 4 + index % 13]} for index in range(64)])
    given = tiny(tmp_path, data=data, pack=True, sequence_parallel=2, steps=2)
    job = prepare(given, 2)
    ranks(2).run(lambda rank: run_job(job) and None)
    assert_matches_plain_run(given, job)


@pytest.mark.slow
def test_compiled_blocks_train_like_one_process(ranks):
    def loss(model, *rest):
        if type(model.lm_head.weight) is not torch.nn.Parameter and model.model.layers[0]._compiled_call_impl is None:
            for block in model.model.layers:
                block.compile(backend="aot_eager")
        return padded(model, *rest)

    trains_like_one_process(ranks(2), family("llama"), sgd, loss, sequence_parallel=2)
