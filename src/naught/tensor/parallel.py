"""Carries a plan out on a model: split layers get their forward, and tensor ranks enter the model in step."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial, update_wrapper
from typing import Any

import torch
from torch import Tensor, nn

from naught import private
from naught.comm.control import name_ranks
from naught.errors import UsageError
from naught.patching import Patches
from naught.tensor.inputs import digest, plain_tensors, with_true_gradients
from naught.tensor.layers import Linear, Table
from naught.tensor.operations import summed
from naught.tensor.plan import SplitKind, Style, TensorPlan
from naught.tensor.randomness import Randomness
from naught.tensor.vocabulary import CausalLoss, Vocabulary
from naught.zero.communicators import Communicators
from naught.zero.flat import ParamInfo
from naught.zero.scopes import Scope

_WAITS = 8  # calls in which the ranks compare inputs that lie on a GPU, which makes the host wait


class TensorParallel:
    def __init__(
        self,
        plan: TensorPlan,
        roots: Sequence[nn.Module],
        scopes: Sequence[Scope],
        infos: Mapping[int, ParamInfo],
        comms: Communicators,
    ) -> None:
        self._groups, self._transport = comms.groups, comms.tensor
        self._randomness = Randomness(comms.device, self._transport.rank)
        self._patches = patches = Patches()
        self._linears: dict[nn.Module, Linear] = {}
        self._calls = 0
        self._open: str | None = None  # the column layer whose sharded output no row layer has taken yet
        for layer, style in plan.layers.items():
            patches.replace(layer, "forward", self._forward_of(layer, style, infos))
        for module, style in plan.styles.items():
            if style.opens or style.closes:
                patches.replace(
                    module, "forward", partial(self._border, module, plan.names[module], style, module.forward)
                )
        for module, name in plan.counts:
            patches.replace(module, name, getattr(module, name) // plan.ranks)
        blocks = {scope.module for scope in scopes if scope.is_block}
        for module in plan.names:
            # A user may call a model's trunk, and leave its head out.
            trunk = any(inner in blocks for inner in module.modules() if inner is not module)
            if module in roots or (trunk and plan.takes_whole_input(module)):
                patches.add_hooks(
                    module.register_forward_pre_hook(partial(self._enter, module in roots), with_kwargs=True)
                )
            head = self._linears.get(getattr(module, "lm_head", module))
            if head is not None and head.gathers and CausalLoss.suits(module):
                loss = CausalLoss(module, head)
                patches.replace(module, "forward", update_wrapper(partial(loss.forward), module.forward))
                patches.replace(module, "loss_function", loss)
        if self._groups.pipeline.size == 1:  # a pipeline may send a sharded activation on to its next rank
            for root in roots:
                patches.add_hooks(root.register_forward_hook(self._leave))

    def _forward_of(self, layer: Any, style: Style, infos: Mapping[int, ParamInfo]) -> Callable[..., Tensor]:
        weight = infos[id(layer.weight)]
        if style.kind is SplitKind.TABLE:
            return Table(layer, weight, self._transport)
        self._linears[layer] = Linear(layer, style, weight, infos.get(id(layer.bias)), self._transport)
        return self._linears[layer]

    def _border(self, module: nn.Module, name: str, style: Style, forward: Any, *args: Any, **kwargs: Any) -> Any:
        """Run a layer that has sharded activations on one side. An adapter's dropout acts on its input."""
        if module.training:
            self._randomness.rejoin() if style.opens else self._randomness.part()
        output = forward(*args, **kwargs)
        self._crossed(name if style.opens else None, module.training)
        return output

    @torch.compiler.disable
    def _crossed(self, opened: str | None, training: bool) -> None:
        self._randomness.part() if opened is not None and training else self._randomness.rejoin()
        if private.backward_id() is None:  # a recomputation may stop halfway
            self._open = opened

    @torch.compiler.disable
    def _enter(self, root: bool, module: nn.Module, args: Any, kwargs: Any) -> Any:
        if root:
            self._open = None
        elif self._open is not None or private.backward_id() is not None:
            return None
        if private.backward_id() is None:
            self.agree([each for each in plain_tensors((args, kwargs)) if root or not each.is_floating_point()])
        return with_true_gradients((args, kwargs), self._mean)

    def _mean(self, values: Tensor) -> Tensor:
        return summed(values, self._transport) / self._transport.size

    def agree(self, inputs: Sequence[Tensor] = ()) -> None:
        """Take the random state of the first tensor rank, and make sure that all have its inputs."""
        control = self._groups.tensor.control
        control.doing, self._calls = "a forward pass with the other tensor ranks", self._calls + 1
        seen, state = digest(inputs, may_wait=self._calls <= _WAITS), self._randomness.state()
        answers = control.all_gather_bytes(seen + state)
        if len({answer[: len(seen)] for answer in answers}) > 1:
            raise UsageError(
                f"The tensor {name_ranks(control.world_ranks)} got different inputs, but they compute one forward pass "
                "together. Choose each rank's data by naught.data_rank(model) and naught.data_size(model), not by its "
                "rank in the job."
            )
        if answers[0] != seen + state:
            self._randomness.adopt(answers[0][len(seen) :])

    @torch.compiler.disable
    def _leave(self, module: nn.Module, args: Any, output: Any) -> None:
        if name := self._open:
            self._open = None
            self._randomness.rejoin()
            raise UsageError(
                f'{name} is split "colwise", but no "rowwise" layer ran after it, so each tensor rank has only some of '
                'its features. In tensor_plan, add that layer or use "colwise_gather_output".'
            )

    @contextlib.contextmanager
    def set_aside(self) -> Iterator[None]:
        """Let other micro-batches run while this one pauses, perhaps between a column layer and its row layer."""
        paused, self._open = (self._open, self._randomness), None
        self._randomness = Randomness(self._transport.device, self._transport.rank)
        try:
            yield
        finally:
            self._open, self._randomness = paused

    def vocabulary(self, head: nn.Module) -> Vocabulary | None:
        """This rank's share of the classes, if `head` is a plain layer that is split by them."""
        linear = self._linears.get(head)
        return Vocabulary(linear) if linear is not None and linear.gathers and not linear.transposed else None

    def close(self) -> None:
        self._randomness.rejoin()
        self._patches.close()
