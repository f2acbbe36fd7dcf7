"""`optimizer.state` between steps, for an optimizer whose state an `Update` keeps.

The first look after a step fills it: a proxy for each tensor with a value for each element, and a copy of all else.
The user may change it as any dict. The next step or checkpoint takes the changes over, and empties it again.
"""

from __future__ import annotations

import io
from collections.abc import Callable, Hashable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from naught import private
from naught.errors import UsageError
from naught.layout import Span
from naught.memory.store import read_into, write_from
from naught.optim.update import LazyDict, LazyState, Share, State, Update, is_elementwise, placed_scalar
from naught.proxy.access import TensorAccess
from naught.proxy.sources import Address, TensorSource
from naught.proxy.tensor import Target, is_proxy, is_whole, source_of, whole_proxy
from naught.zero.flat import ParamInfo
from naught.zero.states import ModelStates

_Description = dict[int, tuple[dict[str, torch.dtype], State]]  # by parameter: the sharded tensors, and all else


class StateSource(TensorSource):
    def __init__(self, service: str, update: Update, info: ParamInfo, key: str, dtype: str) -> None:
        super().__init__(info, getattr(torch, dtype))
        self._service, self._update, self._key, self._dtype = service, update, key, dtype
        self.owner = update.owner(info)

    @property
    def name(self) -> str:
        return f"the optimizer's {self._key} of {self.info.name}"

    @property
    def address(self) -> Address:
        return [self._service, self.access.number_of(self.info), self._key, self._dtype]

    @property
    def layout(self) -> Hashable:
        return super().layout if self.owner is None else (self._service, self.info)

    def _share(self) -> Share:
        self.info.flat.wait_update()
        if not isinstance(share := (self._update.held(self.info) or {}).get(self._key), Share):
            raise UsageError(f"This tensor stood for {self.name}, which is gone. To keep one, take a `.clone()`.")
        return share

    def read(self, span: Span, out: Tensor) -> None:
        share = self._share()
        read_into(out, share.stored, share.position(span.shifted(-self.info.span.start)))

    def store(self, values: Tensor) -> None:
        if values.numel():
            share = self._share()
            write_from(values, share.stored, share.start)


def _same(now: Any, before: Any) -> bool:
    if now is before:
        return True
    if type(now) is not type(before) or is_proxy(now):
        return False
    if isinstance(now, Tensor):
        return now.dtype == before.dtype and torch.equal(now.cpu(), before.cpu())
    return type(now) in (int, float, bool, str) and now == before


class StateView:
    def __init__(
        self, optimizer: torch.optim.Optimizer, update: Update, states: ModelStates, access: TensorAccess
    ) -> None:
        self._optimizer, self._update, self._states, self._access = optimizer, update, states, access
        self._name = f"state {len(access.finders)}"
        self._source: Callable[..., TensorSource] = partial(StateSource, self._name, update)
        access.finders[self._name], access.services[self._name] = self._source, self._describe
        self._shown: dict[ParamInfo, State] | None = None  # as it was when it was filled
        self._entries: dict[ParamInfo, LazyDict] = {}  # the same objects after every step
        self.infos: list[ParamInfo] = []
        self._state = LazyState()
        self._state.fill, self._state.own = self._fill, optimizer.state
        optimizer.state = self._state  # type: ignore[assignment]

    def _describe(self, wanted: bool) -> _Description:
        own: _Description = {}
        for info in self.infos:
            if info.flat.here and self._update.speaks_for(info) and (state := self._update.held(info)):
                dtypes = {key: value.stored.dtype for key, value in state.items() if isinstance(value, Share)}
                own[self._access.number_of(info)] = dtypes, {k: v for k, v in state.items() if k not in dtypes}
        torch.save(own, file := io.BytesIO())
        groups, device = self._states.comms.groups, self._states.policy.device
        messages = (groups.world if groups.pipeline.size > 1 else groups).control.all_gather_bytes(file.getvalue())

        def placed(storage: Any, location: str) -> Any:
            return storage if location == "cpu" else storage.to(device=device)

        # These bytes come from the job's own ranks, and an optimizer may keep any object.
        parts = [torch.load(io.BytesIO(each), placed, weights_only=False) for each in messages if wanted]
        return {number: entry for part in parts for number, entry in part.items()}

    def _fill(self) -> None:
        if self._shown is not None or self._states.closed:
            return
        job = self._states.comms.groups.pipeline.size > 1
        described = self._access.ask(self._name, "a read of optimizer.state", job)
        self._shown = {}
        for info in self.infos:
            if (entry := described.get(self._access.number_of(info))) is not None:
                dtypes, state = entry
                self._shown[info] = private.tree_map_only(Tensor, Tensor.clone, state) | {
                    key: whole_proxy(Target(self._source(info, key, str(dtype).removeprefix("torch."))), dtype)
                    for key, dtype in dtypes.items()
                }
                shown = self._state[info.parameter] = self._entries.setdefault(info, LazyDict.filled_by(self._fill))
                shown.update(self._shown[info] | state)

    def changes(self) -> dict[ParamInfo, State]:
        """The new state of each parameter whose state the user has changed."""
        state: Mapping[Any, Any] = self._optimizer.state
        if state is not self._state:
            return {info: dict(state.get(info.parameter, {})) for info in self.infos}
        changed = {}
        for info in self.infos if self._shown is not None else ():
            now, before = dict(state.get(info.parameter, {})), (self._shown or {}).get(info, {})
            if now.keys() != before.keys() or not all(_same(now[key], before[key]) for key in now):
                changed[info] = now
        return changed

    def commit(self) -> None:
        """Take the changes over. It is local, but follows a barrier, since another rank may still be reading."""
        if self._shown is None and self._optimizer.state is self._state:
            return
        self._states.before_read()
        changes = {info: self._sliced(info, state) for info, state in self.changes().items() if self._holds(info)}
        for info, (other, slices) in changes.items():
            shares = self._update.reset(info, other, {key: values.dtype for key, values in slices.items()})
            for key, values in slices.items():
                write_from(values, shares[key].stored, shares[key].start)
        shared = {key: value for key, value in dict.items(self._optimizer.state) if isinstance(key, str)}
        self._state.own.update(shared)
        for each in self._state, *self._entries.values():
            dict.clear(each)
        self._optimizer.state, self._shown = self._state, None  # type: ignore[assignment]

    def _holds(self, info: ParamInfo) -> bool:
        return info.flat.here and self._update.held(info) is not None

    def _sliced(self, info: ParamInfo, state: State) -> tuple[State, dict[str, Tensor]]:
        other, slices, home = {}, {}, self._source(info, "", "float32")
        for key, value in state.items():
            if is_proxy(value):
                source = source_of(value)
                if not is_whole(value, source) or source.layout != home.layout or source.whole() is not None:
                    raise UsageError(
                        f"optimizer.state has a view of {source.name} as the {key} of {info.name}. Put a `.clone()` of "
                        "it there."
                    )
                slices[key] = source.load().clone()
            elif is_elementwise(key, value, info.full_shape):
                values = home.slice_of(value.detach())
                slices[key] = values.to(info.flat.precise.dtype) if values.is_floating_point() else values
            else:
                other[key] = placed_scalar(key, value, info.flat.policy.update_device)
        return other, slices

    def remove(self) -> None:
        self._access.services.pop(self._name, None)
        self._optimizer.state = self._state.own
