"""The hooks on backward: they take each gradient from autograd before it reaches `.grad`, and hand it to `GradSync`."""

from __future__ import annotations

import weakref
from collections.abc import Iterable
from typing import Any

import torch

from naught import private
from naught.patching import Patches
from naught.zero.flat import FlatBuffer, ParamInfo
from naught.zero.policy import is_real
from naught.zero.states import ModelStates


class BackwardHooks:
    def __init__(self, states: ModelStates) -> None:
        self._states = states
        self._nodes: dict[ParamInfo, torch.autograd.graph.Node] = {}
        self._patches = Patches()
        # The gradients that are still to come, for each of the backward passes that reentrant checkpoints nest.
        self._awaited: dict[tuple[int | None, FlatBuffer], set[ParamInfo]] = {}
        self._pass = 0

    def attach(self, infos: Iterable[ParamInfo]) -> None:
        """Hook every parameter that could ever get a gradient, so that unfreezing needs no telling.

        Torch gives a parameter a new node when its dtype or device changes, even for a moment.
        """
        on_gradient = weakref.WeakMethod(self._on_gradient)  # the garbage collector cannot see autograd's references

        def hook_for(reference: weakref.ref[ParamInfo]) -> Any:
            def hook(gradients: tuple[torch.Tensor | None]) -> tuple[None] | None:
                method, info = on_gradient(), reference()
                return None if method is None or info is None else (method(info, gradients[0]),)

            return private.uncompiled(hook)

        with private.unguarded(), torch.inference_mode(False):
            for info in (info for info in infos if info.flat.here and is_real(info.flat.dtype)):
                trainable = info.parameter.requires_grad
                node = torch.autograd.graph.get_gradient_edge(info.parameter.requires_grad_()).node
                info.parameter.requires_grad_(trainable)
                if node is not self._nodes.get(info):
                    self._nodes[info] = node
                    self._patches.add_hooks(node.register_prehook(hook_for(weakref.ref(info))))

    def _on_gradient(self, info: ParamInfo, values: torch.Tensor | None) -> None:
        states = self._states
        states.track_backward()
        awaited = self._awaited_of(info.flat)
        with private.unguarded():
            frozen = not info.parameter.requires_grad
        if values is not None and not frozen:
            states.grad_sync.add(info, values, states.scaler.scale_of_backward())
        awaited.discard(info)
        if not awaited:
            states.residency.done_with(states.unit_of(info))
            states.grad_sync.complete(info.flat)

    def _awaited_of(self, flat: FlatBuffer) -> set[ParamInfo]:
        if self._pass != self._states.backward_passes:
            self._pass, self._awaited = self._states.backward_passes, {}
        if (key := (private.backward_id(), flat)) not in self._awaited:
            self._awaited[key] = {info for info in flat.infos if private.will_run(self._nodes[info])}
        return self._awaited[key]

    def close(self) -> None:
        self._patches.close()
        self._nodes.clear()
        self._awaited.clear()
