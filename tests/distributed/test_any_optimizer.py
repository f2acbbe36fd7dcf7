"""An optimizer that naught does not know gives one process's update, and resumes. It runs in lockstep, on proxies."""

import importlib
import warnings

import pytest
import torch
import torch.distributed as dist
from harness import device, every_backend, every_stage, on_device
from harness.models import Stack, language, llama, regression
from harness.oracle import OneRank, assert_same, draw, training
from torch import nn

import naught


def resuming(
    make, folder, build=Stack, loss=regression, steps=4, around=lambda optimizer, work: (work(), optimizer.step())
):
    """naught's ranks go on from a checkpoint, with a new model, in the middle."""

    def loop(run):
        def start():
            model = build().to(device())
            run.shard(model, optimizer := make(model))
            getattr(optimizer, "train", lambda: None)()
            return model, optimizer

        model, optimizer = start()
        for step in range(steps):

            def work(step=step, model=model, optimizer=optimizer):
                optimizer.zero_grad()
                with torch.enable_grad():
                    for rank in run.ranks:
                        run.backward(model, loss(model, draw(rank, step)))

            around(optimizer, work)
            if step == steps // 2 and isinstance(run, OneRank):
                naught.save(folder, model, optimizer)
                model, optimizer = start()
                naught.load(folder, model, optimizer)
        getattr(optimizer, "eval", lambda: None)()
        run.note_weights(model)

    return loop


class Normalized(torch.optim.Optimizer):
    """It combines all tensors, pairs them by position, knows one by identity, and keeps flat state."""

    def __init__(self, model):
        super().__init__(model.parameters(), {"lr": 0.1})
        self.special = {id(model.last.weight)}

    @torch.no_grad()
    def step(self, closure=None):
        parameters = self.param_groups[0]["params"]
        size = sum(p.grad.square().sum().item() for p in parameters) ** 0.5
        for parameter, neighbour in zip(parameters, parameters[1:] + parameters[:1], strict=True):
            state = self.state[parameter]
            if not state:
                state["start"], state["mean"] = (
                    parameter.data.flatten().clone(),
                    on_device(torch.zeros(parameter.shape)),
                )
            moved = torch.dot(state["start"] - parameter.flatten(), parameter.grad.flatten())
            state["mean"].lerp_(parameter.grad + moved * neighbour.grad.mean(), 0.5)
            old = parameter.data
            parameter.data = parameter.data - state["mean"] * (0.2 if id(parameter) in self.special else 0.1) / size
            parameter.lerp_(old, 0.25)


class Around(torch.optim.Optimizer):
    """It keeps its state in another optimizer, and looks twice if it is given a closure."""

    def __init__(self, model):
        super().__init__(model.parameters(), {})
        self.inner = torch.optim.AdamW(self.param_groups, 0.01, eps=0.01, foreach=True)

    @torch.no_grad()
    def step(self, closure):
        closure()
        shifts = {p: 0.1 * p.grad for p in self.param_groups[0]["params"]}
        for parameter, shift in shifts.items():
            parameter.add_(shift)
        closure()
        for parameter, shift in shifts.items():
            parameter.sub_(shift)
        self.inner.step()


class Fused(torch.optim.AdamW):
    def __init__(self, model):
        super().__init__(model.parameters(), 0.01, eps=0.01, fused=True)


def wrapped(model):
    optimizer = torch.optim.SGD(model.parameters(), 0.05, momentum=0.9)
    step = optimizer.step

    def twice():
        step()
        step()

    optimizer.step = twice
    return optimizer


def with_closure(optimizer, work):
    optimizer.step(work)


@every_backend
@every_stage
def test_an_optimizer_sees_all_its_parameters_and_its_closure(ranks, stage, backend, tmp_path):
    ranks(2).runs_like_one_process(resuming(Normalized, tmp_path), stage=stage, backend=backend)
    ranks(2).runs_like_one_process(resuming(Around, tmp_path, around=with_closure), stage=stage, backend=backend)


@pytest.mark.parametrize(
    ("make", "fields"),
    [
        (wrapped, {}),
        (Fused, {}),
        (Normalized, {"offload_optimizer": "disk"}),
        (Normalized, {"offload_optimizer": "cpu", "backend": "cuda"}),
        (Normalized, {"replicas": 2}),
    ],
)
def test_wrapped_steps_subclasses_offload_and_replicas(ranks, make, fields, tmp_path):
    fields = fields | ({"offload_folder": tmp_path} if fields.get("offload_optimizer") == "disk" else {})
    ranks(2).runs_like_one_process(resuming(make, tmp_path / "checkpoint"), **fields)


@pytest.mark.parametrize("axis", ["tensor_parallel", "pipeline_parallel"])
def test_it_sees_whole_tensors_across_tensor_and_pipeline_ranks(ranks, axis, tmp_path):
    def make(model):
        model.last = model.lm_head
        optimizer = Normalized(model)
        del model.last
        return optimizer

    def loop(run):
        model = llama(2)
        run.shard(model, optimizer := make(model))
        for step in range(2):
            if isinstance(run, OneRank):
                naught.forward_backward(model, lambda model, step: language(model, draw(0, step)), [step])
            else:
                language(model, draw(0, step)).backward()
            run.note("norm", nn.utils.clip_grad_norm_(model.parameters(), 0.1, 1))
            optimizer.step()
            optimizer.zero_grad()
            model.lm_head.weight.data.clamp_(-0.02, 0.02)
            if isinstance(run, OneRank):
                naught.save(tmp_path, model, optimizer)
                naught.load(tmp_path, model, optimizer)
        run.note_weights(model)

    assert_same(ranks(2).play(loop, **{axis: 2}), ranks(2).expected(loop, 1, "collective", {}), 1e-4)


def test_its_state_is_sharded_and_it_steps_the_masters_without_traffic(ranks):
    def task(rank):
        torch.manual_seed(0)
        model = Stack(width=16)
        before, optimizer = {name: p.detach().clone() for name, p in model.named_parameters()}, Fused(model)
        optimizer.param_groups[0] |= {"lr": 1e-5, "weight_decay": 0, "eps": 1e-12, "fused": None}
        naught.shard(model, optimizer, transport="collective", precision="bf16")
        regression(model, draw(rank, 0)).backward()
        signs, sent = {name: p.grad.sign().cpu() for name, p in model.named_parameters()}, naught.report(model).sent
        optimizer.step()
        report = naught.report(model)
        assert report.sent == sent and report.optimizer < 0.6 * 12 * sum(p.numel() for p in model.parameters())
        expected = {name: value - 1e-5 * signs[name] for name, value in before.items()}
        torch.testing.assert_close(naught.full_state_dict(model), expected, rtol=0, atol=2e-7)
        naught.close(model)

    ranks(2).run(task)


def test_one_that_needs_raw_memory_gets_whole_tensors_on_an_owner(ranks):
    class Raw(torch.optim.Optimizer):
        @torch.no_grad()
        def step(self):
            for group in self.param_groups:
                group["calls"] += 1
                for parameter in group["params"]:
                    state = self.state[parameter]
                    state["sum"] = state.get("sum", 0) + parameter.grad
                    assert parameter.data_ptr()
                    parameter.sub_(state["sum"], alpha=0.05 / group["calls"])

    def loop(run):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            training(Stack, lambda model: Raw(model.parameters(), {"calls": 0}), regression)(run)
        assert any("Raw needs the memory" in str(each.message) for each in caught) == isinstance(run, OneRank)

    ranks(2).runs_like_one_process(loop)


def test_one_that_runs_collectives_of_its_own_is_refused_by_name(fresh_ranks):
    class Broadcasting(torch.optim.SGD):
        def step(self):
            dist.broadcast(self.param_groups[0]["params"][0].data, 0)

    def task(rank):
        model = Stack()
        _, optimizer = naught.shard(model, Broadcasting(model.parameters()), transport="collective")
        regression(model, draw(rank, 0)).backward()
        with pytest.raises(naught.NaughtError, match="broadcast_ on first.weight.*single-device"):
            optimizer.step()

    fresh_ranks(2).run(task)


def third_party(module, name, **options):
    return lambda model: getattr(importlib.import_module(module), name)(model.parameters(), **options)


def lookahead(model):
    from pytorch_optimizer import Lookahead

    return Lookahead(torch.optim.SGD(model.parameters(), 0.05, momentum=0.9), k=2)


def sam(model):
    from pytorch_optimizer import SAM

    return SAM(model.parameters(), torch.optim.SGD, lr=0.05, momentum=0.9)


def in_two_steps(optimizer, work):
    work()
    optimizer.first_step(zero_grad=True)
    work()
    optimizer.second_step(zero_grad=True)


def eight_bit(model):
    """The first layer's state is overridden to 32 bits, by identity."""
    bitsandbytes = pytest.importorskip("bitsandbytes")

    bitsandbytes.optim.GlobalOptimManager.get_instance().register_module_override(
        model.first, "weight", {"optim_bits": 32}
    )
    return bitsandbytes.optim.Adam8bit(model.parameters(), 1e-3, eps=1e-2, min_8bit_size=32)


def adapted():
    import peft

    model = peft.get_peft_model(llama(1), peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"]))
    return model


def lora_fa(model):
    from peft.optimizers import create_lorafa_optimizer

    return create_lorafa_optimizer(model, lr=1e-3)


OF_PYTORCH_OPTIMIZER = {
    **{name: {"eps": 1e-2} for name in ("Lamb", "AdaBelief", "Adan", "MADGRAD", "AdamP", "NovoGrad", "Ranger", "Yogi")},
    **{name: {} for name in ("LARS", "SM3", "CAME", "AdaFactor", "Shampoo", "Fromage", "StableAdamW")},
}
TABLE = {
    "Prodigy": (third_party("prodigyopt", "Prodigy", d0=1e-2, eps=1e-2), {}),
    "AdamWScheduleFree": (third_party("schedulefree", "AdamWScheduleFree", lr=1e-2, eps=1e-2), {}),
    "SGDScheduleFree": (third_party("schedulefree", "SGDScheduleFree", lr=0.05), {}),
    "DAdaptAdam": (third_party("dadaptation", "DAdaptAdam", d0=1e-2, eps=1e-2), {}),
    "DAdaptSGD": (third_party("dadaptation", "DAdaptSGD", d0=1e-2), {}),
    "Lookahead": (lookahead, {}),
    "SAM": (sam, {"around": in_two_steps}),
    "Adam8bit": (eight_bit, {}),
    "LoRA-FA": (lora_fa, {"build": adapted, "loss": language}),
    **{
        name: (third_party("pytorch_optimizer", name, lr=1e-2, **options), {})
        for name, options in OF_PYTORCH_OPTIMIZER.items()
    },
}
QUICK = "Prodigy", "AdamWScheduleFree", "DAdaptAdam"


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name in QUICK else pytest.mark.slow) for name in TABLE]
)
def test_a_third_party_optimizer_gives_one_processs_update_and_resumes(ranks, name, tmp_path):
    make, options = TABLE[name]
    ranks(2).runs_like_one_process(resuming(make, tmp_path, **options))
