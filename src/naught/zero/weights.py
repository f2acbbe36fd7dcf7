"""Reads and writes of full weights and gradients, outside the forward pass of their unit."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NoReturn

import torch

from naught.errors import UsageError
from naught.zero import full
from naught.zero.backward import BackwardHooks
from naught.zero.flat import ParamInfo
from naught.zero.policy import master_dtype
from naught.zero.states import ModelStates


class _WholeExperts(torch.autograd.Function):
    """A copy of a weight that is dealt over expert ranks. It can be read, as for a log, but not be part of a loss."""

    @staticmethod
    def forward(ctx: Any, parameter: torch.Tensor, info: ParamInfo) -> torch.Tensor:
        ctx.weight_name = info.name
        return info.engine.tensors.read_weight(info, info.flat.device).to(info.flat.dtype)

    @staticmethod
    def backward(ctx: Any, *_: torch.Tensor) -> NoReturn:
        raise UsageError(
            f"The loss uses {ctx.weight_name} outside its module, but expert_parallel has dealt it over the ranks. "
            "For a penalty on the weights use the optimizer's weight_decay, or leave expert_parallel out."
        )


class WeightAccess:
    def __init__(self, states: ModelStates, backward: BackwardHooks) -> None:
        self._states, self._comms, self._backward = states, states.comms, backward

    def borrow(self, info: ParamInfo) -> torch.Tensor:
        """A differentiable view of the full weight. One rank may ask for it alone: the others serve the gather."""
        unit = self._states.unit_of(info)
        self._states.track_backward()
        info.engine.assigned.check([info])
        if unit.expert:
            return _WholeExperts.apply(info.parameter, info)
        self._states.residency.gather(unit)
        return unit.borrow(info)

    def saving(self) -> contextlib.AbstractContextManager[object]:
        """The context in which to compute with borrowed weights."""
        return contextlib.nullcontext() if self._states.policy.resident else self._states.residency.saving(False)

    def full_weight(self, info: ParamInfo, device: torch.device | None) -> torch.Tensor | None:
        """A full parameter at master precision. All ranks ask, after a barrier."""
        # Another pipeline rank does not know whether there is a master.
        dtype = info.flat.precise.dtype if self._comms.pipeline.size == 1 else master_dtype(info.flat.dtype)
        return full.assemble(self._comms, info, info.flat.read_precise, dtype, device)

    def full_gradient(self, info: ParamInfo) -> torch.Tensor | None:
        """A parameter's full gradient. All ranks ask, after `finalize`."""
        grad_sync = self._states.grad_sync
        if not grad_sync.state(info).used:
            return None
        read = partial(grad_sync.read, info)
        return full.assemble(self._comms, info, read, master_dtype(info.flat.dtype), self._comms.device)

    @contextlib.contextmanager
    def gathered(self, infos: Sequence[ParamInfo], writer: int | None = None) -> Iterator[None]:
        """Let the user hold private, full copies as plain parameters.

        The writes of the rank `writer` are kept. Without one, the lowest rank that changes a parameter wins.
        """
        self._states.barrier("naught.gathered()")
        first = [info for info in infos if not info.lent]
        for info in infos:
            info.lent += 1
        try:
            for info in first:
                info.parameter.__class__ = torch.nn.Parameter
                with torch.inference_mode(False):
                    info.parameter.data = self._compute_weight(info)
            yield
            self._keep_writes(first, writer)
        finally:
            for info in infos:
                info.lent -= 1
            for info in first:
                info.engine.views.note_lent(info)
                self._states.unit_of(info).take_back(info)
            self._backward.attach(first)

    def _compute_weight(self, info: ParamInfo) -> torch.Tensor:
        flat = info.flat
        exact = flat.policy.resident and not flat.policy.quantizes_weights(flat.dtype)
        if flat.full is not None and exact and self._comms.groups.mesh.data_only and not info.split:
            return info.view(flat.full).clone()
        weight = full.assemble(self._comms, info, flat.read, flat.dtype, flat.device)
        assert weight is not None
        return weight

    @torch.no_grad()
    def _keep_writes(self, infos: Sequence[ParamInfo], writer: int | None) -> None:
        self._states.barrier("the end of naught.gathered()")
        mine: list[bool | None] = []
        for info in infos:
            now, before = info.parameter.detach(), self._compute_weight(info)
            fits = (now.shape, now.dtype, now.device) == (before.shape, before.dtype, before.device)
            mine.append(not torch.allclose(now, before, 0, 0, equal_nan=True) if fits else None)
        if writer not in (None, self._comms.groups.world.rank):
            mine = [False] * len(infos)
        by_parameter = zip(*self._comms.groups.world.control.all_gather_object(mine), strict=True)
        writers = dict(zip(infos, by_parameter, strict=True))
        for info in (info for info, wrote in writers.items() if None in wrote):
            raise UsageError(
                f"{info.name} was given another shape, dtype or device inside naught.gathered, so nothing was written. "
                "Write with copy_, and resize a model before naught.shard."
            )
        written = {info: wrote.index(True) for info, wrote in writers.items() if any(wrote)}
        for info, rank in written.items():
            full.scatter_from(self._comms.world, info, info.parameter.detach(), rank, changes_only=True)
        self._states.end_write(written)
