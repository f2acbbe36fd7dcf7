"""Outside a forward pass, weights, gradients and optimizer state compute like one process's. See Note [Proxies]."""

import copy

import pytest
import torch
import torch.distributed as dist
from harness import device, every_backend, every_stage, on_device, sharding_stages
from harness.models import Block, Stack, adamw, language, llama, regression, sgd
from harness.oracle import OneRank, assert_same, draw
from harness.ranks import transport_of
from torch import nn
from torch.nn.utils import clip_grad_norm_, clip_grad_value_
from torch.optim import swa_utils

import naught
from naught import RankError, UsageError
from naught.integrations import stepwise


def with_hooks(after_backward=(), after_step=(), build=Stack, make=sgd, loss=regression, steps=None):
    """A loop whose step i calls the i-th hooks with the model and the optimizer, and notes what they return."""

    def call(run, hooks, step, *arguments):
        if step < len(hooks) and (value := hooks[step](*arguments)) is not None:
            run.note(hooks[step].__name__, value)

    def loop(run):
        model = build()
        optimizer = make(model)
        run.shard(model, optimizer)
        for step in range(steps or max(len(after_backward), len(after_step)) + 1):
            for rank in run.ranks:
                run.backward(model, loss(model, draw(rank, step), rank, step))
            call(run, after_backward, step, model, optimizer)
            optimizer.step()
            optimizer.zero_grad()
            call(run, after_step, step, model, optimizer)
        run.note_weights(model)

    return loop


def ramp(like):
    return on_device(torch.linspace(-1, 1, like.numel())).view(like.shape)


def clips(order, foreach=None):
    return lambda model, _: clip_grad_norm_(model.parameters(), 0.05, order, foreach=foreach)


def clips_by_value(model, _):
    clip_grad_value_(model.parameters(), 0.01)
    return clip_grad_norm_(model.parameters(), 0.02)


def edits_gradients(model, _):
    first, second, third, *_ = (p for p in model.parameters() if p.grad is not None)
    first.grad.mul_(ramp(first)).add_(0.01)
    first.grad[1:3] = 0.02
    second.grad /= 3
    second.grad.data = second.grad.data.flip(0)
    third.grad = third.grad.sign() * 0.01
    third.grad.add_(third.data, alpha=0.01)
    return first.grad.norm()


def reads_gradients(model, _):
    gradients = [p.grad for p in model.parameters() if p.grad is not None]
    numbers = [each for g in gradients[:4] for each in (g.norm(), g.norm(1), g.max(), g.min(), g.mean(), g.abs().sum())]
    return torch.cat(
        [torch.stack(numbers), gradients[0].T[1], on_device(torch.tensor(gradients[1].flatten().tolist()))]
    )


def clips_as_trainers_do(model, _):
    if not stepwise.is_sharded(model):
        clip_grad_value_(model.parameters(), 0.02)
        return clip_grad_norm_(model.parameters(), 0.1, 1)
    stepwise.clip_by_value(model.parameters(), 0.02)
    return stepwise.clip(model.parameters(), 0.1, 1)


GRADIENTS = [
    clips_as_trainers_do,
    clips(2),
    clips(1),
    clips(torch.inf),
    clips(3, False),
    clips_by_value,
    edits_gradients,
    reads_gradients,
]


@torch.no_grad()
def clamps(model, _):
    for parameter in model.parameters():
        parameter.clamp_(-0.3, 0.3)


def writes_through_data(model, _):
    first, second, *_ = model.parameters()
    first.data.mul_(0.9).add_(ramp(first), alpha=0.01)
    first.data[:, 2] += 0.1
    second.data = 0.1 * ramp(second)
    torch._foreach_mul_([p.data for p in model.parameters()], 1.01)


def writes_in_other_ways(model, _):
    nn.init.constant_(model.first.bias, 0.1)
    nn.init.eye_(model.blocks[0].up.weight)
    row = model.last.weight[0]
    with torch.no_grad():
        row.neg_()
        torch.add(model.blocks[1].up.weight, model.blocks[2].up.weight, out=model.blocks[3].up.weight)
    with torch.inference_mode():
        model.first.weight.data.view(-1)[::2].mul_(2)
    return torch.stack([p.detach().norm() for p in model.parameters()])


def swaps_data(model, _):
    old = model.first.weight.data
    model.first.weight.data = ramp(old)
    seen = model(on_device(torch.ones(1, 7)))
    model.first.weight.data = old
    return seen


def bypasses_torch_function(model, _):
    other = nn.Parameter(on_device(torch.ones(1)))
    other.data = model.first.weight
    assert model.first.weight.new_tensor([2]) + model.first.weight.data.new([1]) + model.last.bias.new([3]) == 6
    return torch.tensor(model.first.weight) + 2 * other.detach()


WEIGHTS = [clamps, writes_through_data, writes_in_other_ways, swaps_data, bypasses_torch_function]


def reads_state(model, optimizer):
    state = optimizer.state[next(model.parameters())]
    assert len(optimizer.state) == len(list(model.parameters())) and state.keys() == {"step", "exp_avg", "exp_avg_sq"}
    return state["exp_avg"] / state["exp_avg_sq"].norm() + state["step"].item()


def edits_state(model, optimizer):
    for state in optimizer.state.values():
        state["exp_avg"].mul_(0.5)
        state["step"].add_(3)
    first, second, *_ = model.parameters()
    optimizer.state[first]["exp_avg"] = 0.1 * ramp(first)
    del optimizer.state[second]


STATE = [reads_state, edits_state, reads_state, lambda _, optimizer: optimizer.state.clear()]


@every_backend
@every_stage
def test_gradients_weights_and_state_are_read_and_written_as_in_one_process(ranks, stage, backend):
    ranks(2).runs_like_one_process(with_hooks(GRADIENTS, WEIGHTS), stage=stage, backend=backend)
    ranks(2).runs_like_one_process(with_hooks((), STATE, make=adamw), stage=stage, backend=backend)


@pytest.mark.parametrize(
    ("size", "fields"),
    [(1, {}), (3, {}), (2, {"offload_optimizer": "cpu", "backend": "cuda"}), (2, {"offload_optimizer": "disk"})],
)
def test_so_they_are_on_other_numbers_of_ranks_and_under_offload(ranks, size, fields, tmp_path):
    fields = fields | ({"offload_folder": tmp_path} if fields.get("offload_optimizer") == "disk" else {})
    ranks(size).runs_like_one_process(with_hooks(GRADIENTS, WEIGHTS), **fields)
    ranks(size).runs_like_one_process(with_hooks((), STATE, make=adamw), **fields)


def test_the_state_of_whole_tensors_is_read_and_written_on_its_owner(ranks):
    def halves(model, optimizer):
        for state in optimizer.state.values():
            for value in (value for key, value in state.items() if key != "step"):
                value.mul_(0.5)
        return optimizer.state[model.first.bias]["variance"] + optimizer.state[model.first.weight]["row_var"].sum()

    ranks(2).runs_like_one_process(
        with_hooks((), [halves], make=lambda model: torch.optim.Adafactor(model.parameters()))
    )


@pytest.mark.parametrize("fields", [{"tensor_parallel": 2}, {"replicas": 2}])
def test_so_they_are_on_a_mesh(ranks, fields):
    def loop(run):
        if isinstance(run, OneRank) and "tensor_parallel" in fields:
            run.ranks = [0]
        hooks = [clips(2), clips(1), clips_by_value, reads_gradients], [clamps, reads_state, edits_state]
        with_hooks(*hooks, build=lambda: llama(1), make=adamw, loss=language)(run)

    expected = ranks(2).expected(loop, 1 if "tensor_parallel" in fields else 2, "collective", {})
    assert_same(ranks(2).play(loop, **fields), expected, 1e-4)


@every_backend
@sharding_stages
def test_one_rank_reads_alone_also_in_a_steady_loop(ranks, stage, backend):
    def loop(run):
        model = Stack()
        optimizer = adamw(model)
        run.shard(model, optimizer)
        weight = model.blocks[1].up.weight
        for step in range(9):
            for rank in run.ranks:
                for micro in range(1 + rank):
                    run.backward(
                        model, model(on_device(torch.randn(5, 7, generator=draw(rank, step, micro))), [rank]).mean()
                    )
            if 0 in run.ranks and step in (0, 4):  # only rank 1 has used this block
                run.note_own(0, weight.grad.norm() + weight.grad * weight.data.max())
            optimizer.step()
            if 0 in run.ranks and step == 8:
                run.note_own(0, weight.grad + optimizer.state[weight]["exp_avg"])
            optimizer.zero_grad()
        run.note_weights(model)

    ranks(2).runs_like_one_process(loop, stage=stage, backend=backend)


def sharded(backend, build=Stack, make=sgd, **fields):
    torch.manual_seed(0)
    model = build()
    return naught.shard(model, make(model), transport=transport_of(backend), **fields)


def test_clipping_norms_and_elementwise_work_gather_nothing(ranks):
    def task(rank):
        model, optimizer = sharded("collective", make=adamw)
        regression(model, draw(rank, 0)).backward()
        optimizer.step()
        before = naught.report(model).sent
        for hook in clips(2), clips(1), clips_by_value, clamps:
            hook(model, optimizer)
        for parameter in model.parameters():
            parameter.grad.mul_(ramp(parameter)).sub_(optimizer.state[parameter]["exp_avg"])
            assert parameter.data.norm() + parameter.grad.norm() > 0
        assert naught.report(model).sent == before
        naught.close(model)

    ranks(2).run(task)


def test_what_only_some_ranks_change_is_named_and_changes_nothing(ranks):
    def task(rank):
        model, optimizer = sharded("collective")
        regression(model, draw(rank, 0)).backward()
        optimizer.step()
        before, kept = naught.full_state_dict(model), model.first.weight.grad
        with pytest.raises(RankError, match=r"rank 0 in mul_\(\) on first.weight.*rank 1 in optimizer.step"):
            optimizer.step() if rank else model.first.weight.data.mul_(2)
        optimizer.param_groups[0]["lr"] = 0.1 + rank
        with pytest.raises(RankError, match=r"\['lr'\] differs.*0.1 on rank 0, 1.1 on rank 1"):
            optimizer.step()
        optimizer.param_groups[0]["lr"] = 0.1
        if rank == 0:
            optimizer.state.clear()
        with pytest.raises(RankError, match="Only some ranks have changed optimizer.state"):
            optimizer.step()
        optimizer.zero_grad()
        with pytest.raises(UsageError, match="gradient of first.weight, which has been dropped"):
            kept.sum()
        torch.testing.assert_close(naught.full_state_dict(model), before, rtol=0, atol=0)
        naught.close(model)

    ranks(2).run(task)


@every_backend
@pytest.mark.parametrize("fused", [None, True])
def test_a_grad_scaler_unscales_and_skips_on_all_ranks(ranks, backend, fused):
    def loop(run):
        model = Stack().to(device())
        optimizer = torch.optim.AdamW(model.parameters(), 0.01, eps=0.01, fused=fused)
        scaler = torch.amp.GradScaler(device(), init_scale=1024, growth_interval=2)
        run.shard(model, optimizer)
        for step in range(4):
            for rank in run.ranks:
                overflow = torch.inf * model.last.bias.sum() if (rank, step) == (1, 1) else 0
                run.backward(model, scaler.scale(regression(model, draw(rank, step)) + overflow))
            if step == 2:
                scaler.unscale_(optimizer)
                run.note("norm", clip_grad_norm_(model.parameters(), 0.1))
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
            run.note("scale", scaler.get_scale())
        run.note_weights(model)

    ranks(2).runs_like_one_process(loop, backend=backend)


AVERAGES = {
    "lerp": torch.no_grad()(lambda slow, quick: slow.lerp_(quick, 0.004)),
    "data": lambda slow, quick: setattr(slow, "data", slow.data * 0.996 + quick.data * 0.004),
    "copy": torch.no_grad()(lambda slow, quick: slow.copy_(slow * 0.996 + quick * 0.004)),
}


@every_backend
@sharding_stages
def test_moving_averages_keep_the_masters_precision_in_bf16(ranks, stage, backend):
    def task(rank):
        torch.manual_seed(0)
        student, teacher = Block(6), Block(6).bfloat16().float().requires_grad_(False)
        goal, expected = student.up.weight.detach().clone(), teacher.up.weight.clone()
        averaged = swa_utils.AveragedModel(student, multi_avg_fn=swa_utils.get_ema_multi_avg_fn(0.9)).to(device())
        fields = {"stage": stage, "transport": transport_of(backend), "precision": "bf16"}
        naught.shard(student, sgd(student), **fields), naught.shard(teacher, **fields)
        for average in [*AVERAGES.values()] * 2:
            average(teacher.up.weight, student.up.weight)
            expected.lerp_(goal, 0.004)
        torch.testing.assert_close(naught.full_state_dict(teacher)["up.weight"], expected)
        torch.testing.assert_close(teacher.up.weight.to(torch.bfloat16).cpu(), expected.bfloat16())
        shadow = student.up.weight.clone().detach()  # as diffusers' EMAModel does
        averaged.update_parameters(student)
        student.up.weight.data.mul_(1.001)
        averaged.update_parameters(student)
        with torch.no_grad():
            shadow.sub_(0.1 * (shadow - student.up.weight))
        for each in shadow, averaged.module.up.weight.detach():
            torch.testing.assert_close(each.cpu(), goal * 1.0001, rtol=1e-6, atol=1e-7)
        naught.close([student, teacher])

    ranks(2).run(task, backend=backend)


class Writing(Block):
    """A codebook, a mask, and an initialization in the first pass."""

    def __init__(self):
        super().__init__(7)
        self.codes = nn.Parameter(torch.zeros(7), requires_grad=False)
        self.more = nn.Parameter(torch.zeros(7), requires_grad=False)

    def forward(self, x):
        self.codes.data.lerp_(ramp(self.codes), 0.3)
        self.up.weight.data *= ramp(self.up.weight) > -0.5
        with torch.no_grad():
            self.more.add_(0.1)
        if self.down.bias.any():
            self.down.bias.data = torch.zeros_like(self.down.bias)
        return super().forward(x + self.codes + self.more)


@every_backend
@every_stage
def test_writes_in_a_units_own_forward_pass_are_kept(ranks, stage, backend):
    def loop(run):
        model = nn.Sequential(Writing(), Writing(), nn.Linear(7, 1))
        optimizer = sgd(model)
        run.shard(model, optimizer)
        for step in range(3):
            for micro in range(2):  # the same on all ranks, so that one pass is the oracle
                regression(model, draw(0, step, micro)).backward()
            run.note("codes", model[0].codes.data + model[1].more)
            optimizer.step()
            optimizer.zero_grad()
        run.note_weights(model)

    ranks(2).runs_like_one_process(loop, stage=stage, backend=backend)


@every_backend
@sharding_stages
def test_torchscript_a_loss_from_gathered_and_collectives_see_the_weights(ranks, stage, backend):
    def loop(run):
        model = Stack()
        optimizer = sgd(model)
        run.shard(model, optimizer)
        scripted = torch.jit.CompilationUnit("def f(x, w):\n    return (x @ w.t()).square().mean() + w.sin().sum()\n").f
        for rank in run.ranks:
            x = on_device(torch.randn(5, 7, generator=draw(rank, 0))).requires_grad_()
            run.backward(model, scripted(x, model.first.weight))
            with naught.gathered(model) if isinstance(run, OneRank) else torch.enable_grad():
                loss = regression(model, draw(rank, 1))
            run.backward(model, loss)
        if isinstance(run, OneRank):
            dist.all_reduce(model.first.weight.grad)
            model.first.weight.grad /= run.size
        run.note_gradients(model)
        run.note("copy", copy.deepcopy(model.first.weight.grad))

    ranks(2).runs_like_one_process(loop, stage=stage, backend=backend)
