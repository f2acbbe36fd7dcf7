"""Kinds of training loop, each as one step on a `Net`. The tests of results and of flat memory both run them all."""

import contextlib

import torch
from torch.utils.checkpoint import checkpoint

from harness import device, on_device
from harness.models import Stack, sgd
from harness.oracle import draw

LOOPS = {}


def kind(function):
    LOOPS[function.__name__] = function
    return function


def batch(rank, step, micro=0):
    return on_device(torch.randn(5, 7, generator=draw(rank, step, micro)))


def _fail(*_):
    raise ArithmeticError


class Net(Stack):
    def __init__(self):
        super().__init__(depth=3)

    def forward(self, x, fail=None, call=lambda block, x: block(x)):
        x = self.first(x)
        for index, block in enumerate(self.blocks):
            with block.up.register_forward_hook(_fail) if (fail, index) == ("forward", 1) else contextlib.nullcontext():
                x = call(block, x)
            if (fail, index) == ("backward", 1):
                x.register_hook(_fail)
        return self.last(x).square()

    def encode(self, x):
        return self.blocks[2].up(self.blocks[0](self.first(x)))


def looping(one_step, steps):
    def loop(run):
        model = Net()
        optimizer = sgd(model)
        run.shard(model, optimizer)
        for step in range(steps):
            one_step(run, model, optimizer, step)
        run.note_weights(model)

    return loop


def passes(run, model, step, **options):
    for rank in run.ranks:
        run.backward(model, model(batch(rank, step), **options).mean())


def finish(optimizer):
    optimizer.step()
    optimizer.zero_grad()


@kind
def two_forwards_then_two_backwards(run, model, optimizer, step):
    for rank in run.ranks:
        for loss in [model(batch(rank, step, micro)).mean() for micro in range(2)]:
            run.backward(model, loss)
    finish(optimizer)


@kind
def retain_graph(run, model, optimizer, step):
    for rank in run.ranks:
        output = model(batch(rank, step))
        run.backward(model, output.mean(), retain_graph=True)
        run.backward(model, output.max())
    finish(optimizer)


@kind
def forward_with_no_backward(run, model, optimizer, step):
    model(batch(7, step))
    passes(run, model, step)
    model(batch(8, step))
    finish(optimizer)


@kind
def no_grad_and_inference_mode(run, model, optimizer, step):
    for mode in torch.inference_mode, torch.no_grad:
        with mode():
            run.note("evaluation", model(batch(7, step)))
            run.note("encoding", model.encode(batch(7, step)))
        passes(run, model, step)
    finish(optimizer)


@kind
def model_zero_grad(run, model, optimizer, step):
    passes(run, model, step + 9)
    model.zero_grad()
    passes(run, model, step)
    optimizer.step()
    model.blocks[1].zero_grad(set_to_none=step % 2 == 0)
    optimizer.step()


@kind
def zeros_in_place_of_none(run, model, optimizer, step):
    for rank in run.ranks:  # what an earlier step used goes on being decayed
        run.backward(model, (model.encode if step % 2 else model)(batch(rank, step)).mean())
    optimizer.step()
    (model if step % 2 else optimizer).zero_grad(set_to_none=False)


@kind
def gradients_kept_over_steps_and_clipped_twice(run, model, optimizer, step):
    for micro in range(2):
        passes(run, model, step + 9 * micro)
        run.note("norm", run.clip(model.blocks if micro else model, 0.1))
    optimizer.step()


@kind
def closure(run, model, optimizer, step):
    def evaluate():
        optimizer.zero_grad()
        passes(run, model, step)
        return step

    with torch.no_grad():
        assert optimizer.step(evaluate) == step


@kind
def submodules_and_other_methods(run, model, optimizer, step):
    for rank in run.ranks:
        x = batch(rank, step)
        run.backward(model, model.encode(x).mean() + model.blocks[1].forward(model.first(x)).mean())
    finish(optimizer)


@kind
def caught_exceptions(run, model, optimizer, step):
    for fail in "forward", "backward":
        with contextlib.suppress(ArithmeticError):
            passes(run, model, step, fail=fail)
    optimizer.zero_grad()
    passes(run, model, step)
    finish(optimizer)


@kind
def a_failed_backward_keeps_what_it_has_added(run, model, optimizer, step):
    for rank in run.ranks:
        with contextlib.suppress(ArithmeticError):
            run.backward(model, model(batch(rank, step + 9), fail="backward").mean())
    passes(run, model, step)
    finish(optimizer)


@kind
def checkpoint_reentrant(run, model, optimizer, step):
    passes(run, model, step, call=lambda block, x: checkpoint(block, x, use_reentrant=True))
    finish(optimizer)


@kind
def checkpoint_not_reentrant(run, model, optimizer, step):
    passes(run, model, step, call=lambda block, x: checkpoint(block, x, use_reentrant=False))
    finish(optimizer)


@kind
def autocast(run, model, optimizer, step):
    for rank in run.ranks:
        with torch.autocast(device(), torch.bfloat16):
            loss = model(batch(rank, step)).float().mean()
        run.backward(model, loss)
    finish(optimizer)


@kind
def freezing_and_unfreezing(run, model, optimizer, step):
    model.blocks[1].requires_grad_(step % 2 == 0)
    model.blocks[2].up.weight.requires_grad = step % 3 != 1
    passes(run, model, step)
    finish(optimizer)


@kind
def gradient_penalty(run, model, optimizer, step):
    for rank in run.ranks:
        x = batch(rank, step).requires_grad_()
        output = model(x)
        (slope,) = torch.autograd.grad(output.sum(), x, create_graph=True)
        run.backward(model, output.mean() + 0.1 * slope.square().mean())
    finish(optimizer)


@kind
def penalty_on_the_weights_gradient(run, model, optimizer, step):
    for rank in run.ranks:
        loss = model(batch(rank, step)).mean()
        slopes = torch.autograd.grad(loss, list(model.parameters()), create_graph=True)
        run.backward(model, loss + 0.01 * sum(slope.square().sum() for slope in slopes))
    finish(optimizer)


@kind
def weight_penalty(run, model, optimizer, step):
    for rank in run.ranks:
        penalty = sum(parameter.square().sum() for parameter in model.parameters())
        run.backward(model, model(batch(rank, step)).mean() + 0.1 * penalty)
    finish(optimizer)
