"""Expert parallelism gives the results of one process."""

import contextlib
import random
from functools import partial

import pytest
import torch
from harness import device, every_backend, every_device, every_stage, on_device
from harness.hosts import pretending
from harness.loops import LOOPS, batch
from harness.meshes import runs_like_one_process, trains_like_one_process
from harness.mixtures import ARCHITECTURES, FORMS, Sparse, balanced, mixture, own_mixture, with_lora
from harness.models import VOCABULARY, adamw, language, regression, sgd
from harness.oracle import OneRank, assert_same, draw, training
from harness.pipelines import language_loss, pipeline_trains_like_one_process, tokens
from torch import nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import naught

TWO = {"expert_parallel": 2}
OWN = TWO | {"expert_plan": "experts"}


def uneven(rank, step):
    """Some ranks have no micro-batch, and which ones changes."""
    return (rank + step) % 3


@every_stage
@every_backend
def test_a_mixture_trains_like_one_process(ranks, stage, backend):
    fields = TWO | {"stage": stage, "backend": backend, "steps": 3, "micro_batches": 2}
    size = 4 if backend == "collective" else 2
    trains_like_one_process(
        ranks(size), partial(mixture, num_hidden_layers=1), [sgd, adamw][stage % 2], balanced, **fields
    )


@pytest.mark.parametrize("name", ARCHITECTURES)
@every_device
def test_an_architecture_trains_like_one_process(ranks, name):
    trains_like_one_process(ranks(2), partial(mixture, name), sgd, balanced, **TWO)


@every_stage
@every_backend
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("size", [2, 4])
def test_ranks_with_fewer_micro_batches_or_none_serve_their_experts(ranks, stage, backend, form, size):
    fields = OWN | {"stage": stage, "backend": backend, "micro_batches": uneven}
    trains_like_one_process(ranks(size), partial(own_mixture, form, 3, depth=1), adamw, regression, steps=3, **fields)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("skip", [True, False])
def test_an_expert_without_tokens_gets_zeros_or_no_gradient_as_in_one_process(ranks, form, skip):
    fields = OWN | {"expert_parallel": 4}  # the last rank's one expert never gets a token
    trains_like_one_process(ranks(4), partial(own_mixture, form, 4, skip), sgd, regression, steps=3, **fields)


def test_the_class_of_one_expert_is_plan_enough_for_switch_transformers(ranks):
    def build():
        import transformers

        sizes = {"d_model": 8, "d_kv": 4, "d_ff": 6, "num_heads": 2, "num_layers": 2, "num_decoder_layers": 2}
        sparse = {"num_experts": 3, "num_sparse_encoder_layers": 1, "num_sparse_decoder_layers": 1}
        fixed = {"dropout_rate": 0.0, "router_jitter_noise": 0.0, "decoder_start_token_id": 0}
        config = transformers.SwitchTransformersConfig(vocab_size=VOCABULARY, **sizes, **sparse, **fixed)
        return transformers.SwitchTransformersForConditionalGeneration(config)

    trains_like_one_process(ranks(2), build, sgd, language, expert_plan="SwitchTransformersDenseActDense", **TWO)


@pytest.mark.parametrize(
    "fields",
    [
        {"recompute": True},
        {"recompute": True, "offload_activations": "disk", "offload_optimizer": "disk", "offload_parameters": "disk"},
        {"offload_optimizer": "cpu", "stage": 2},
        {"offload_optimizer": "cpu", "offload_parameters": "cpu"},
        {"keep_gathered": 10**6},
        {"units": nn.Linear},
        {"replicas": 2},
        {"tensor_parallel": 2},
    ],
    ids=lambda fields: ",".join(fields),
)
@every_device
def test_it_combines_with_other_fields(ranks, tmp_path, fields):
    fields = TWO | fields | ({"offload_folder": tmp_path} if "disk" in fields.values() else {})
    counts = 2 if "tensor_parallel" in fields else lambda rank, step: 1 + rank % 2 * (step == 1)
    trains_like_one_process(ranks(4), mixture, adamw, language, micro_batches=counts, **fields)


@every_backend
@pytest.mark.parametrize(
    ("hosts", "fields"),
    [("aabb", {}), ("aabb", {"expert_parallel": 4}), ("aabb", {"host_copy": True}), ("abcd", {"host_copy": True})],
    ids=str,
)
def test_it_combines_with_several_hosts(ranks, backend, hosts, fields):
    def loop(run):
        with pretending(hosts):
            training(mixture, sgd, balanced, steps=3, micro_batches=uneven, clip=0.5)(run)

    runs_like_one_process(
        ranks(4), loop, backend, **TWO | fields, transport="auto" if backend == "shared" else "collective"
    )


@every_stage
@every_device
def test_it_combines_with_a_pipeline_whose_data_ranks_have_unequal_work(ranks, stage):
    pipeline_trains_like_one_process(
        ranks(4), mixture, language_loss, tokens, [4, 1], stage=stage, pipeline_parallel=2, **TWO
    )


@pytest.mark.parametrize("size", [2, 4])
@every_device
def test_it_combines_with_rounds(ranks, size):
    counts = [3, 1, 2, 4][:size]
    pipeline_trains_like_one_process(
        ranks(size), mixture, language_loss, tokens, counts, round_size=2, pipeline_parallel=1, **TWO
    )


@pytest.mark.parametrize("reentrant", [True, False])
@every_device
def test_transformers_gradient_checkpointing(ranks, reentrant):
    def build():
        model = mixture()
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        return model

    trains_like_one_process(ranks(2), build, sgd, language, steps=3, micro_batches=uneven, **TWO)


def test_a_selective_checkpoint_caches_none_of_the_tokens_that_a_rank_serves(ranks):
    def loss(model, generator, *_):
        contexts = partial(create_selective_checkpoint_contexts, lambda _, op, *args, **kwargs: "addmm" in str(op))
        return checkpoint(
            model, torch.randn(5, 7, generator=generator), use_reentrant=False, context_fn=contexts
        ).mean()

    trains_like_one_process(ranks(2), partial(own_mixture, "listed"), sgd, loss, micro_batches=uneven, stage=1, **OWN)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@every_device
def test_half_precision_gives_what_it_gives_without_expert_parallelism(ranks, precision):
    loop = training(
        partial(mixture, intermediate_size=16), sgd, language, steps=1, micro_batches=lambda rank, step: 1 + rank
    )
    fields = {"precision": precision} | ({"loss_scale": 64.0} if precision == "fp16" else {})
    plain, dealt = ranks(2).play(loop, **fields), ranks(2).play(loop, **fields, **TWO)
    for result, expected in zip(dealt, plain, strict=True):
        assert_same([result], expected, 2**-6 if precision == "bf16" else 2**-9)


@pytest.mark.parametrize("name", ["qwen3_moe", "gpt_oss"])
@pytest.mark.parametrize("size", [2, 4])
@every_device
def test_lora_on_the_experts_with_a_reference_pass_that_one_rank_makes_alone(ranks, name, size):
    def loss(model, generator, rank, step):
        with torch.no_grad(), model.disable_adapter():
            reference = language(model, generator) if rank == 0 else 0
        return (language(model, generator) - reference).square() / 10

    trains_like_one_process(ranks(size), lambda: with_lora(mixture(name)), sgd, loss, micro_batches=uneven, **TWO)


@pytest.mark.parametrize("inside_gathered", [False, True])
@every_device
def test_generate_with_other_lengths_on_each_rank(ranks, inside_gathered):
    def loop(run):
        model = mixture(eos_token_id=None).eval()
        run.shard(model)
        with naught.gathered(model) if inside_gathered and isinstance(run, OneRank) else contextlib.nullcontext():
            for rank in run.ranks:
                prompt = on_device(torch.randint(VOCABULARY - 8, (1, 3 + rank), generator=draw(rank, 0)))
                run.note_own(rank, model.generate(prompt, max_new_tokens=2 + 3 * rank, do_sample=False))

    runs_like_one_process(ranks(2), loop, **TWO)


@pytest.mark.parametrize(
    "name",
    [
        *("two_forwards_then_two_backwards", "retain_graph", "forward_with_no_backward", "no_grad_and_inference_mode"),
        *("zeros_in_place_of_none", "gradients_kept_over_steps_and_clipped_twice", "closure"),
        "freezing_and_unfreezing",
    ],
)
@pytest.mark.parametrize("stage", [1, 3])
def test_a_kind_of_loop_equals_the_oracle(ranks, name, stage):
    def loop(run):
        model = own_mixture("listed", depth=3)
        model.encode = lambda x: model.blocks[0](model.first(x))
        vars(model.blocks[2])["up"] = model.blocks[2].experts[1][0]  # the layer that a loop freezes
        optimizer = sgd(model)
        run.shard(model, optimizer)
        for step in range(3):
            LOOPS[name](run, model, optimizer, step)
        run.note_weights(model)

    runs_like_one_process(ranks(2), loop, stage=stage, **OWN)


@every_device
def test_a_rank_that_only_serves_computes_under_the_senders_autocast(ranks):
    def loss(model, generator, *_):
        with torch.autocast(device(), torch.bfloat16):
            return regression(model, generator)

    fields = OWN | {"micro_batches": lambda rank, step: int(rank == step)}
    trains_like_one_process(ranks(2), partial(own_mixture, "loop"), sgd, loss, **fields)


def test_one_rank_runs_a_plain_model_while_the_others_step_a_mixture(ranks):
    def loop(run):
        model, reward = own_mixture(), own_mixture()
        run.shard(model, optimizer := sgd(model), **OWN)
        run.shard(reward)
        for step in range(2):
            for rank in run.ranks:
                weight = regression(reward, draw(rank, step)).detach() if rank == 0 else 1
                run.backward(model, weight * regression(model, draw(rank, step)))
            optimizer.step()
        run.note_weights(model)

    ranks(2).runs_like_one_process(loop)


def test_a_hook_on_an_experts_weight_changes_its_gradient_once(ranks):
    def build():
        model = own_mixture()
        model.blocks[0].experts.up.register_hook(lambda gradient: 3 * gradient)
        return model

    trains_like_one_process(ranks(2), build, sgd, regression, micro_batches=uneven, **OWN)


def test_a_gradient_of_the_input_alone_leaves_the_weights_without_one(ranks):
    def loop(run):
        model = own_mixture()
        run.shard(model)
        for rank in run.ranks:
            x = batch(rank, 0).requires_grad_()
            run.note_own(rank, torch.autograd.grad(model(x).sum(), x)[0])
            run.backward(model, model(x).sum(), inputs=[model.blocks[1].experts.up])
        run.note_gradients(model)

    runs_like_one_process(ranks(2), loop, **OWN)


@pytest.mark.parametrize("form", FORMS)
@every_stage
@every_device
def test_expert_weights_are_read_and_written_like_any_others(ranks, form, stage):
    def loop(run):
        model = own_mixture(form, count=3, depth=1)
        optimizer = adamw(model)
        run.shard(model, optimizer)
        for rank in run.ranks:
            run.backward(model, model(batch(rank, 0)).square().mean())
        run.note("norm", torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1, norm_type=1))
        optimizer.step()
        for weight in model.blocks[0].experts.parameters():
            if 1 in run.ranks:  # alone
                run.note_own(1, torch.stack([weight.norm(), weight.detach().flatten()[-1], weight.data.abs().max()]))
                if weight.grad is not None:
                    run.note_own(1, weight.grad.cumsum(0) + optimizer.state[weight]["exp_avg"])
            weight.data.mul_(0.5).add_(torch.arange(weight.numel(), device=device()).view(weight.shape))
        for name, value in model.state_dict().items():
            run.note(name, value)

    runs_like_one_process(ranks(4), loop, stage=stage, **OWN)


@every_device
def test_dropout_in_an_expert_has_the_same_mask_in_backward_on_a_rank_that_only_serves(ranks):
    def run(rank):
        torch.manual_seed(0)
        model = nn.Sequential(Sparse(6, "listed", 5, True, 0.5))
        naught.shard(model, device=device(), **OWN)
        x = on_device(torch.randn(40, 6))
        output = model(x) - model[0].shared(x) if rank == 0 else None
        if rank == 0:
            output.sum().backward()
        # An expert is linear in its last layer, so weights times gradients add up to the output, for one mask.
        weights, last = (
            naught.full_state_dict(model),
            [each for each in model.named_parameters() if each[0].split(".")[-2] == "3"],
        )
        gradients = {name: naught.full_grad(each) for name, each in last}
        total = sum(
            2 * (weights[name].cpu() * each.cpu()).sum() for name, each in gradients.items() if each is not None
        )
        return total.item(), None if output is None else output.sum().item()

    (total, output), _ = ranks(2).run(run)
    assert total == pytest.approx(output, rel=1e-4)


@pytest.mark.parametrize("form", ["loop", "packed", "lora"])
@pytest.mark.parametrize(("saved", "loaded"), [(2, 1), (1, 4), (4, 2)])
def test_a_checkpoint_moves_between_meshes(ranks, tmp_path, form, saved, loaded):
    loss = language if form == "lora" else regression

    def fields(count):
        return {"expert_parallel": count, "expert_plan": "experts"} if count > 1 else {}

    def loop(run):
        def build(count):
            torch.manual_seed(0)
            model = with_lora(mixture("qwen3_moe")) if form == "lora" else own_mixture(form)
            run.shard(model, optimizer := adamw(model), **fields(count))
            return model, optimizer

        model, optimizer = build(saved)
        for step in range(3):
            if step == 2 and isinstance(run, OneRank):
                naught.save(tmp_path, model=model, optimizer=optimizer)
                model, optimizer = build(loaded)
                naught.load(tmp_path, model=model, optimizer=optimizer)
            for rank in run.ranks:
                run.backward(model, loss(model, draw(rank, step)))
            optimizer.step()
            optimizer.zero_grad()
        run.note_weights(model)

    ranks(4).runs_like_one_process(loop)


def test_a_pretrained_mixture_is_read_in_parts_and_exported_as_it_was(ranks, tmp_path):
    import transformers

    mixture().save_pretrained(tmp_path / "given")

    def run(rank):
        model = naught.from_pretrained(tmp_path / "given")
        naught.shard(model, **TWO)
        naught.export(tmp_path / "exported", model)

    ranks(4).run(run)
    given, exported = (transformers.AutoModelForCausalLM.from_pretrained(tmp_path / n) for n in ("given", "exported"))
    torch.testing.assert_close(exported.state_dict(), given.state_dict(), rtol=0, atol=0)


def test_no_expert_is_gathered_and_the_report_counts_the_load(ranks):
    def run(rank, fields):
        torch.manual_seed(0)
        model = mixture(num_local_experts=64, intermediate_size=64)
        naught.shard(model, optimizer := sgd(model), transport="collective", recompute=True, **fields)
        language(model, draw(naught.data_rank(model), 0)).backward()
        optimizer.step()
        return naught.report(model)

    plain, dealt = (ranks(4).run(run, fields)[0] for fields in ({}, {"expert_parallel": 4}))
    assert dealt.sent < plain.sent / 20 and dealt.buffers < plain.buffers / 4
    assert [(len(load), sum(load)) for load in dealt.expert_load.values()] == [(64, 4 * 18 * 2)] * 2
    split = ranks(4).run(run, {"expert_parallel": 4, "sequence_parallel": 2})[0]
    assert [sum(load) for load in split.expert_load.values()] == [2 * 18 * 2] * 2
    assert "model.layers.1.mlp.experts" in repr(dealt) and not plain.expert_load


@pytest.mark.parametrize("seed", range(8))
@every_backend
def test_any_order_of_passes_on_each_rank_equals_the_oracle(ranks, seed, backend):
    """Each step repeats a few times, so that the ranks come to trust a prediction before some leave it."""
    chance = random.Random(seed)
    size, form = chance.choice([2, 4, 4]), chance.choice(FORMS)
    fields = {"expert_parallel": chance.choice([2, size]), "stage": chance.randrange(4), "recompute": seed % 3 == 0}
    usual = ["forward", "backward"] * chance.choice([1, 2])

    def passes(step, rank):
        own = random.Random(f"{seed} {step} {rank}")
        deviates = step > 2 and own.random() < 0.6
        return own.choices(["forward", "forward", "backward", "backward", "evaluate"], k=5) if deviates else usual

    def loop(run):
        model = own_mixture(form, 4, depth=1)
        optimizer = sgd(model)
        run.shard(model, optimizer)
        for step in range(6):
            for rank in run.ranks:
                losses = []
                for micro, kind in enumerate(passes(step, rank)):
                    if kind != "backward":
                        with torch.set_grad_enabled(kind == "forward"):
                            run.note_own(rank, loss := regression(model, draw(rank, step, micro)))
                        losses += [loss] * (kind == "forward")
                    elif losses:
                        run.backward(model, losses.pop(-(micro % 2)))
            optimizer.step()
            optimizer.zero_grad()
        run.note_weights(model)

    runs_like_one_process(ranks(size), loop, backend, **OWN | fields)
