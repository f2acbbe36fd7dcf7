"""Carries a plan out on a model: a call of its experts becomes an exchange with the ranks that hold them."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from functools import partial, update_wrapper
from typing import Any

import torch
from torch import Tensor

from naught import private
from naught.errors import UsageError
from naught.experts.exchange import Dispatch, Exchange, Header
from naught.experts.plan import ExpertPlan, base_of
from naught.patching import Patches
from naught.sequence import probe
from naught.zero.flat import ParamInfo, refuse_to_copy
from naught.zero.residency import changed_since_forward
from naught.zero.states import ModelStates


class ExpertParallel:
    __reduce_ex__ = refuse_to_copy

    def __init__(self, plan: ExpertPlan, states: ModelStates) -> None:
        self._states, self._patches = states, Patches()
        self._exchanges = [
            Exchange(each, states) for each in plan.sets if states.infos[id(each.parameters[0])].flat.here
        ]
        states.add_exchanges(self._exchanges)
        for exchange in self._exchanges:
            experts = exchange.experts
            for member, module in enumerate(experts.modules):
                forward: Callable[..., Tensor] = partial(self._one, exchange, member)
                if experts.module is not None:
                    forward = partial(self._all, exchange, inspect.signature(base_of(module).forward))
                self._patches.replace(module, "forward", update_wrapper(forward, module.forward))

    @torch.compiler.disable
    def _all(self, exchange: Exchange, signature: inspect.Signature, /, *args: Any, **kwargs: Any) -> Tensor:
        """The sum of each token's chosen experts, by their weights."""
        hidden, chosen, weights, *others = signature.bind(*args, **kwargs).arguments.values()
        if others or chosen.is_floating_point() or chosen.shape != weights.shape:
            raise UsageError(
                f"With expert_parallel, {exchange.name} takes three tensors: the hidden states, each token's chosen "
                "experts, and their weights. For another call, give the class of one expert as expert_plan."
            )
        tokens, choices = hidden.reshape(-1, hidden.shape[-1]), chosen.shape[-1]
        numbers, order = chosen.reshape(-1).sort(stable=True)
        bounds = torch.searchsorted(numbers, torch.arange(exchange.experts.count + 1, device=numbers.device))
        counts = bounds.diff().tolist()  # the host waits for a GPU here, since the sizes of the transfers follow
        if sum(counts) != len(order):
            raise UsageError(f"A token chose an expert that is not among the {len(counts)} of {exchange.name}.")
        outputs = self._dispatch(exchange, None, tokens, order, choices, counts)
        mixed = (outputs * weights.reshape(-1, choices, 1)).sum(1).to(hidden.dtype)
        return mixed.view(*hidden.shape[:-1], mixed.shape[-1])

    @torch.compiler.disable
    def _one(self, exchange: Exchange, member: int, /, *args: Any, **kwargs: Any) -> Tensor:
        """One expert of a list, on the tokens that the model has picked for it."""
        hidden, *others = *args, *kwargs.values()
        if others or not isinstance(hidden, Tensor):
            raise UsageError(
                f"With expert_parallel, an expert in {exchange.name} takes one tensor. Leave expert_parallel out."
            )
        tokens = torch.atleast_2d(hidden)
        counts = [len(tokens) * (each == member) for each in range(exchange.experts.count)]
        order = torch.arange(len(tokens), device=tokens.device)
        outputs = self._dispatch(exchange, member, tokens, order, 1, counts).squeeze(1)
        return outputs if hidden.dim() > 1 else outputs.squeeze(0)

    def _dispatch(
        self, exchange: Exchange, member: int | None, tokens: Tensor, order: Tensor, choices: int, counts: list[int]
    ) -> Tensor:
        self._states.check_open()
        self._states.track_backward()
        state = exchange.local.state_of_call(tokens, member)
        trainable = [info for info, learns in zip(exchange.local.infos, state.trainable, strict=True) if learns]
        recording = torch.is_grad_enabled() and (tokens.requires_grad or bool(trainable))
        for info in (info for info in exchange.local.infos if recording and info.lent):
            raise UsageError(
                f"{info.name} is dealt over expert ranks, so it cannot take part in a backward pass inside "
                "naught.gathered. Run the model under torch.no_grad(), or after the block."
            )
        header = Header(state, counts, recording, counted=private.backward_id() is None and not probe.is_running())
        call = Dispatch(header, tokens, order, choices)
        return _Experts.apply(exchange, self._states, call, trainable, tokens, *map(_leaf, trainable))

    def load(self) -> dict[str, list[int]]:
        """For each layer, the tokens that this rank's expert group has sent to each expert."""
        layers: dict[str, list[int]] = {}
        for exchange in self._exchanges:
            layers.setdefault(exchange.name, []).extend(exchange.load)
        return layers

    def close(self) -> None:
        self._patches.close()


def _leaf(info: ParamInfo) -> Tensor:
    """A user's hook runs where the gradient arises, and must not be called again here without one."""
    with private.unguarded():
        hooked = private.has_gradient_hooks(info.parameter)
    return torch.empty(0, device=info.flat.device, requires_grad=True) if hooked else info.parameter


def _by_token(rows: Tensor, order: Tensor, choices: int) -> Tensor:
    """Undo the sort by expert."""
    return torch.empty_like(rows).index_copy_(0, order, rows).unflatten(0, (len(rows) // choices, choices))


def _versions(infos: list[ParamInfo]) -> list[int]:
    with private.unguarded():
        return [private.version(info.parameter) for info in infos]


class _Experts(torch.autograd.Function):
    """Each token's outputs from its chosen experts.

    The weights' gradients arise on the ranks that hold them. The weights are inputs only so that autograd says whether
    it wants those, and so that the engine's hooks then reduce them.
    """

    @staticmethod
    def forward(
        ctx: Any, exchange: Exchange, states: ModelStates, call: Dispatch, trainable: list[ParamInfo], *inputs: Tensor
    ) -> Tensor:
        ctx.exchange, ctx.states, ctx.header, ctx.choices = exchange, states, call.header, call.choices
        ctx.trainable, ctx.versions = trainable, _versions(trainable)
        ctx.save_for_backward(inputs[0], call.order)
        return _by_token(exchange.forward(call), call.order, call.choices)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise UsageError(
                f"create_graph=True needs a second derivative of {ctx.exchange.name}, whose experts are on other "
                "ranks. Leave expert_parallel out."
            )
        ctx.states.track_backward()
        tokens, order = ctx.saved_tensors
        for info, then, now in zip(ctx.trainable, ctx.versions, _versions(ctx.trainable), strict=True):
            if then != now:
                raise changed_since_forward(info)
        nodes = [node for node, _ in ctx.next_functions[1:]]
        wanted = {info for info, node in zip(ctx.trainable, nodes, strict=True) if _accumulates(info, node)}
        header = ctx.header._replace(
            wanted=[info in wanted for info in ctx.exchange.local.infos],
            scale=ctx.states.scaler.scale_of_backward() if wanted else 1.0,
        )
        call = Dispatch(header, tokens, order, ctx.choices, gradient.flatten(0, 1).index_select(0, order))
        of_tokens = _by_token(ctx.exchange.backward(call), order, ctx.choices).sum(1)
        return None, None, None, None, of_tokens if ctx.needs_input_grad[4] else None, *[None] * len(nodes)


def _accumulates(info: ParamInfo, node: Any) -> bool:
    try:
        return private.will_run(node)
    except RuntimeError:  # torch refuses to say where torch.autograd.grad is to return this gradient
        raise UsageError(
            f"torch.autograd.grad cannot return the gradient of {info.name}, which arises on other expert ranks. "
            "Call backward, and read its `.grad`."
        ) from None
