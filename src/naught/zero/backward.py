"""Takes gradients from autograd, and decides when to reduce them."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch

from naught import private
from naught.errors import UsageError
from naught.zero.flat import ParamInfo
from naught.zero.gradient import Gradient
from naught.zero.policy import is_real
from naught.zero.residency import Residency
from naught.zero.resources import Resources
from naught.zero.unit import Unit


class Backward:
    """Follows backward passes. Only speed rests on seeing them begin and end: `flush` sends whatever is left."""

    def __init__(self, units: Sequence[Unit], resources: Resources) -> None:
        self._resources = resources
        self.residency = Residency(self.notice, resources.policy.config.keep_gathered)
        self.gradients = {flat: Gradient(flat) for unit in units for flat in unit.flats}
        self._units = {flat: unit for unit in units for flat in unit.flats}
        self._nodes: dict[ParamInfo, torch.autograd.graph.Node] = {}
        self._handles: list[Any] = []
        self._awaited: dict[tuple[int | None, Gradient], set[ParamInfo]] = {}
        self._running = False
        self.is_directed = False
        self._on_complete: Callable[[Gradient], None] | None = None
        self.passes = 0  # since the last step
        self.expected_passes = 1  # stages 0 and 1 reduce in the pass that was the last one in the step before
        self.arrivals = 0  # gradients taken, ever

    def attach(self, infos: Iterable[ParamInfo]) -> None:
        """Hook every parameter that could ever get a gradient, so that unfreezing needs no telling.

        Torch gives a parameter a new node when its dtype or device changes, even for a moment.
        """
        receive = weakref.WeakMethod(self._receive)  # autograd's references are hidden from the garbage collector

        def hook_for(reference: weakref.ref[ParamInfo]) -> Any:
            def hook(gradients: tuple[torch.Tensor | None]) -> tuple[None] | None:
                method, info = receive(), reference()
                return None if method is None or info is None else (method(info, gradients[0]),)

            return torch.compiler.disable(hook)

        with private.unguarded(), torch.inference_mode(False):
            for info in (info for info in infos if info.flat in self.gradients and is_real(info.flat.dtype)):
                trainable = info.parameter.requires_grad
                node = torch.autograd.graph.get_gradient_edge(info.parameter.requires_grad_()).node
                info.parameter.requires_grad_(trainable)
                if node is not self._nodes.get(info):
                    self._nodes[info] = node
                    self._handles.append(node.register_prehook(hook_for(weakref.ref(info))))

    @property
    def reducing(self) -> bool:
        return not self._resources.policy.holds_gradients or self.passes == self.expected_passes

    @contextlib.contextmanager
    def directed(self, on_complete: Callable[[Gradient], None] | None) -> Iterator[None]:
        """Leave it to a pipeline to count passes and to pause between them.

        Given `on_complete`, gradients are held, and it is told of each one that a pass has finished with.
        """
        self.is_directed, self._on_complete = True, on_complete
        try:
            yield
        finally:
            self.is_directed, self._on_complete = False, None

    def notice(self) -> None:
        """Note whether a backward pass is running. One that an exception ended has left no word."""
        if private.backward_id() is None:
            self._running = False
        elif not self._running:
            self._running = True
            self._awaited.clear()
            self.passes += not self.is_directed
            private.after_backward(self._finish)

    def _receive(self, info: ParamInfo, values: torch.Tensor | None) -> None:
        self.notice()
        gradient = self.gradients[info.flat]
        key = private.backward_id(), gradient
        if (awaited := self._awaited.get(key)) is None:
            awaited = self._awaited[key] = {each for each in info.flat.infos if private.will_run(self._nodes[each])}
        with private.unguarded():
            frozen = not info.parameter.requires_grad
        if values is not None and not frozen:
            self.add(info, values, self._scale_in_force())
        awaited.discard(info)
        if not awaited:
            self.residency.done_with(self._units[info.flat])
            if self._on_complete is not None:
                self._on_complete(gradient)
            elif self.reducing and gradient.unsent:
                self._resources.scheduler.request(gradient, gradient.op)

    def _scale_in_force(self) -> float:
        scale = self._resources.groups.world.loss_scale
        if scale is None and self._resources.policy.config.precision == "fp16":
            raise UsageError(
                'With precision="fp16" the loss must be scaled, or small gradients round to zero. '
                "Call naught.backward(model, loss) in place of loss.backward()."
            )
        return scale or 1.0

    def add(self, info: ParamInfo, values: torch.Tensor, scale: float) -> None:
        """Take a gradient of `scale` times the loss. The loss may be another model's, with another scale."""
        values = values.detach() if values.requires_grad else values
        if scale != self._resources.loss_scale:
            values = values * (self._resources.loss_scale / scale)
        self.gradients[info.flat].add(info, values, hold=self._on_complete is not None or not self.reducing)
        self.arrivals += 1

    @torch.compiler.disable
    def _finish(self) -> None:
        self._running = False
        self.residency.end_pass()
        if self.reducing and not self.is_directed:
            self.flush()
            self._resources.finish_reductions()
            # So that a collective of the user's own may follow, though the ranks took different paths.
            self._resources.scheduler.drain("the end of backward")

    def flush(self) -> None:
        """Reduce all that this rank has not sent."""
        unsent = [(gradient, gradient.op) for gradient in reversed(self.gradients.values()) if gradient.unsent]
        for index, (gradient, op) in enumerate(unsent):
            if gradient.unsent:  # it may have gone with another rank's request in the meantime
                self._resources.scheduler.request(gradient, op, then=unsent[index + 1 :])

    def stepped(self) -> None:
        """All ranks expect the same number of passes, or equal passes could leave one waiting to reduce alone."""
        if self._resources.policy.holds_gradients:
            counts = self._resources.groups.control.all_gather_bytes(self.passes.to_bytes(8, "big"))
            self.expected_passes = int.from_bytes(max(counts), "big") or self.expected_passes
        self.passes = 0

    def close(self) -> None:
        while self._handles:
            self._handles.pop().remove()
        self._nodes.clear()
        self._awaited.clear()
        self.residency.close()
        for gradient in self.gradients.values():
            gradient.close()
