"""`state_dict()` of a sharded model: whole tensors at master precision, which one rank may ask for alone."""

from __future__ import annotations

import contextlib
import warnings
import weakref
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import nn

from naught import private
from naught.errors import NaughtWarning, UsageError
from naught.hardware import check_fits, fits, place_for
from naught.patching import Patches
from naught.quantized.layers import packed_linear
from naught.zero.flat import ParamInfo
from naught.zero.guard import effects
from naught.zero.policy import is_real, master_dtype

EXPORT_FIX = "Use naught.export for the weights, or naught.save for a checkpoint: they gather nothing."


def _saved_dtype(info: ParamInfo) -> torch.dtype:
    """The master's dtype, or for a frozen parameter the one that it was given in."""
    return master_dtype(info.flat.dtype) if info.flat.trainable or info.parameter.requires_grad else info.given_dtype


def _whole_bytes(infos: Iterable[ParamInfo]) -> int:
    return sum(info.full_shape.numel() * _saved_dtype(info).itemsize for info in infos)


def _is_at_hand(info: ParamInfo) -> bool:
    """Whether this rank has the exact weights. The stage decides, not the transport, so CPUs and GPUs do the same."""
    whole = info.flat.policy.config.stage < 3 and not info.split and info.placement.mesh.pipeline == 1
    return whole and info.flat.precise.dtype == info.flat.dtype == info.given_dtype


class StateDictEntry(torch.Tensor):
    """A copy of a whole weight, or a view of one. As in a plain state dict, a write to it changes the parameter."""

    source: _Source

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        entries = [each for each in private.tree_leaves((args, kwargs)) if isinstance(each, StateDictEntry)]
        with private.unguarded():
            versions = [private.version(each) for each in entries]
        if all(each is cls or each is torch.Tensor for each in types):
            with private.unguarded():
                result = func(*args, **kwargs or {})
        else:  # a sharded parameter must have its turn
            args, kwargs = private.tree_map_only(cls, cls._plain, (args, kwargs or {}))
            result = func(*args, **kwargs)
        with private.unguarded():
            pairs = zip(entries, versions, strict=True)
            written = dict.fromkeys(each.source for each, then in pairs if private.version(each) != then)
            sources = {private.storage_id(each): each.source for each in entries}

            def mark(value: Any) -> Any:
                plain = type(value) is torch.Tensor and value.layout is torch.strided
                return source.entry(value) if plain and (source := sources.get(private.storage_id(value))) else value

            result = type(result)(map(mark, result)) if type(result) in (tuple, list) else mark(result)
        for source in written:
            source.write_back()
        for each in effects(func, args, kwargs or {})[1] if any(each.source.is_old for each in entries) else ():
            if isinstance(each, StateDictEntry):
                each.source.warn_if_old()
        return result

    def _plain(self) -> torch.Tensor:
        self.source.warn_if_old()
        with private.unguarded():
            return self.as_subclass(torch.Tensor)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._plain().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[Any, Any]) -> torch.Tensor:
        return self._plain().clone()

    def __repr__(self, **options: Any) -> str:  # type: ignore[override]
        return self._plain().__repr__(**options)


class _Source:
    """The parameter that some entries were copied from. It does not keep the model alive."""

    def __init__(self, info: ParamInfo, whole: torch.Tensor) -> None:
        self._info, self._whole, self._version = weakref.ref(info), whole, _version(info)

    def entry(self, view: torch.Tensor) -> StateDictEntry:
        entry = view.as_subclass(StateDictEntry)
        entry.source = self
        return entry

    @property
    def is_old(self) -> bool:
        return (info := self._info()) is not None and _version(info) != self._version

    def warn_if_old(self) -> None:
        if self.is_old:
            warnings.warn(
                "This state dict has the weights of the time when it was taken. In one process it would have followed "
                "the model. Call state_dict() again for the new ones, or `copy.deepcopy` it at once to keep the old.",
                NaughtWarning,
                stacklevel=1,
            )

    def write_back(self) -> None:
        if (info := self._info()) is None or info.engine.closed:
            return
        if self.is_old:
            raise UsageError(
                f"A write to a state dict's {info.name} changes the model, but the model has changed since that "
                "state_dict() call. Call state_dict() again, or write to a `.clone()`."
            )
        with torch.no_grad():
            info.parameter.copy_(self._whole)
        self._version = _version(info)


def _version(info: ParamInfo) -> int:
    with private.unguarded():
        return private.version(info.parameter)


def _save_pretrained(module: Any, inside: Sequence[ParamInfo], *args: Any, **kwargs: Any) -> Any:
    """transformers writes `dtype` to the config. The compute dtype would make `from_pretrained` round the weights."""
    for name in (name for name, each in module.named_modules() if packed_linear(each) is not None):
        raise UsageError(
            f"save_pretrained would write {name} in naught's packed form, which transformers cannot load. Save the "
            "adapter alone, or use naught.export."
        )
    kind, info = type(module), max(inside, key=lambda each: each.full_shape.numel() * is_real(each.given_dtype))
    with contextlib.ExitStack() as undo:
        if not info.lent and info.given_dtype != info.flat.dtype:
            own = vars(kind).get("dtype")
            undo.callback(partial(delattr, kind, "dtype") if own is None else partial(setattr, kind, "dtype", own))
            kind.dtype = info.given_dtype
        return kind.save_pretrained(module, *args, **kwargs)


class StateDicts:
    """Fills in the sharded parameters of one engine's modules."""

    def __init__(self, infos: Mapping[int, ParamInfo], device: torch.device, elsewhere: set[int]) -> None:
        """`elsewhere` has the ids of the modules that only some pipeline ranks run."""
        self._infos, self._device, self._elsewhere = infos, device, elsewhere
        self._latest: weakref.WeakValueDictionary[ParamInfo, StateDictEntry] = weakref.WeakValueDictionary()
        self._adapters: set[int] = set()  # the ids of peft's parameters
        self._nbytes = _whole_bytes(infos.values())
        policy = next(iter(infos.values())).flat.policy
        self._ranks_on_host = policy.ranks // policy.hosts

    def attach(self, module: nn.Module, inside: Sequence[ParamInfo], patches: Patches) -> None:
        for name in getattr(type(module), "adapter_layer_names", ()):
            if isinstance(adapters := getattr(module, name, None), nn.Module):
                self._adapters.update(map(id, adapters.parameters()))
        if (
            inside
            and hasattr(type(module), "save_pretrained")
            and isinstance(getattr(type(module), "dtype", 0), property)
        ):
            patches.replace(module, "save_pretrained", partial(_save_pretrained, module, inside))
        patches.replace(module, private.MODULE_SAVING, partial(self._save, module, inside))

    def _save(
        self, module: nn.Module, inside: Sequence[ParamInfo], destination: dict[str, Any], prefix: str, keep_vars: bool
    ) -> None:
        getattr(type(module), private.MODULE_SAVING)(module, destination, prefix, keep_vars)
        if keep_vars:
            return
        for name, _ in module.named_buffers(recurse=False) if id(module) in self._elsewhere else ():
            # Inside naught.gathered, every pipeline rank has been given the buffers.
            if prefix + name in destination and not any(info.lent for info in self._infos.values()):
                raise UsageError(
                    f"state_dict() needs the buffer {prefix}{name}, which only one pipeline rank updates. "
                    "Call naught.full_state_dict(model) or naught.export on every rank."
                )
        if not inside:
            return
        # Each module checks for all below it, so ranks that fill one host's memory together stop in time.
        wanted = self._wanted(inside, device := place_for(self._nbytes, self._device))
        check_fits("state_dict()", _whole_bytes(wanted), device, EXPORT_FIX)
        for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
            if (info := self._infos.get(id(parameter))) and info in wanted and prefix + name in destination:
                destination[prefix + name] = self._entry(info, device, destination)

    def _wanted(self, infos: Sequence[ParamInfo], device: torch.device) -> set[ParamInfo]:
        """The parameters to copy. The others' entries are views of them, which gather when they are read."""
        wanted = {info for info in infos if not info.lent and not _is_at_hand(info)}
        # peft takes the whole state dict to save an adapter, and drops the frozen weights unread.
        if self._adapters and not fits(self._nbytes * self._ranks_on_host, device):
            return {info for info in wanted if id(info.parameter) in self._adapters or info.parameter.requires_grad}
        return wanted

    def _entry(self, info: ParamInfo, device: torch.device, destination: Mapping[str, Any]) -> StateDictEntry:
        """A tied weight is one tensor under all its names, which is how `save_pretrained` finds the tie."""
        entry = self._latest.get(info)
        if entry is None or not any(entry is each for each in destination.values()):
            with torch.inference_mode(False):
                whole = info.engine.tensors.read_weight(info, device).to(_saved_dtype(info))
                self._latest[info] = entry = _Source(info, whole).entry(whole)
        return entry
