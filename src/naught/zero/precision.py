"""Which weights compute in fp32 under half precision, and the casts where a tensor meets another dtype."""

from __future__ import annotations

import functools
import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from naught.config import Config
from naught.patching import Patches
from naught.zero.picking import original_name, pick, picks_nothing
from naught.zero.policy import DTYPES, is_real
from naught.zero.scopes import Scope

_BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)
_CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.ParameterList, nn.ParameterDict)
_ROUTER = re.compile(r"(^|[._])(gate|gating|router|wg)(\.|$)")
_HEAD = re.compile(r"(^|[._])(head|classifier|score)(\.|$)")


@dataclass(frozen=True)
class Dtypes:
    """The compute dtype of each parameter, and why some are fp32. Parameters are keyed by their ids."""

    half: torch.dtype | None
    of: Mapping[int, torch.dtype]
    asked: frozenset[int] = frozenset()  # by `keep_fp32`, so the model's code does not expect fp32 there
    made: frozenset[int] = frozenset()  # fp32 in a model that was given in 16 bits
    declared: frozenset[int] = frozenset()  # by the model's class, whose code expects fp32 there

    @property
    def wide_stream(self) -> bool:
        """Whether the model keeps hidden states in fp32 on purpose, as T5 does because fp16 would overflow."""
        return self.half is torch.float16 and bool(self.declared)


def choose_dtypes(roots: Sequence[nn.Module], config: Config, given: Mapping[int, torch.dtype] | None = None) -> Dtypes:
    """`given` has the original dtypes of parameters that are sharded already."""
    parameters = {id(parameter): parameter for root in roots for parameter in root.parameters()}
    dtypes = {key: (given or {}).get(key, parameter.dtype) for key, parameter in parameters.items()}
    asked = _asked(roots, config.keep_fp32, strict=given is None)
    half = None if config.precision is None else DTYPES[config.precision]
    norms = {id(p) for root in roots for m in root.modules() if isinstance(m, _BATCH_NORMS) for p in m.parameters()}
    declared = frozenset(key for root in roots for key in (_declared(root, half) if half else ()))
    made = frozenset(key for root in roots for key in (_made_fp32(root, dtypes) if half else ())) - declared - norms
    kept = asked | declared | made | (norms if half else set())
    of = {key: (torch.float32 if key in kept else half or d) if is_real(d) else d for key, d in dtypes.items()}
    return Dtypes(None if half is torch.float32 else half, of, frozenset(asked - declared), made, declared)


def _asked(roots: Sequence[nn.Module], keep_fp32: Any, strict: bool) -> set[int]:
    found: set[int] = set()
    for each in keep_fp32 or ():
        picked, named = pick(roots, each)
        keys = {*map(id, named), *(id(p) for module in picked for p in module.parameters())}
        if strict and not keys:
            raise picks_nothing("keep_fp32", each, roots)
        found |= keys
    return found


def _declared(root: nn.Module, half: torch.dtype) -> Iterator[int]:
    """transformers has a list for fp16 and a strict one for bf16 too. diffusers has one list for both."""
    for module in root.modules():
        patterns = list(getattr(module, "_keep_in_fp32_modules_strict", None) or ())
        if half is torch.float16 or not hasattr(module, "_keep_in_fp32_modules_strict"):
            patterns += getattr(module, "_keep_in_fp32_modules", None) or ()
        search = re.compile("|".join(each.replace("*", ".*") for each in patterns)).search
        for name, parameter in module.named_parameters() if patterns else ():
            if search(original_name(name)):
                yield id(parameter)


def _made_fp32(root: nn.Module, dtypes: Mapping[int, torch.dtype]) -> Iterator[int]:
    """The fp32 parameters of a 16-bit model, except those that are fp32 only to serve as master weights.

    That is what peft's adapters are, and the trainable layers of a model whose 16-bit weights are all frozen.
    """
    sizes: Counter[int] = Counter()
    trains_half = False
    for parameter in (each for each in root.parameters() if is_real(dtypes[id(each)])):
        sizes[dtypes[id(parameter)].itemsize] += parameter.numel()
        trains_half |= dtypes[id(parameter)].itemsize == 2 and parameter.requires_grad
    if sizes[2] <= sizes[4]:
        return
    layers = [(m, name) for m in root.modules() for name in getattr(type(m), "adapter_layer_names", ())]
    adapters = {id(p) for m, name in layers if name != "modules_to_save" for p in _parameters(getattr(m, name, None))}
    for name, parameter in root.named_parameters():
        meant = trains_half or not parameter.requires_grad or _ROUTER.search(name) or _HEAD.search(name)
        if meant and dtypes[id(parameter)] is torch.float32 and id(parameter) not in adapters:
            yield id(parameter)


def _parameters(value: object) -> Iterator[nn.Parameter]:
    return value.parameters() if isinstance(value, nn.Module) else iter(())


def _cast(value: Any, dtype: torch.dtype) -> Any:
    if isinstance(value, torch.Tensor):
        return value.to(dtype) if value.dtype is not dtype and is_real(value.dtype) else value
    if isinstance(value, nn.utils.rnn.PackedSequence):
        return value.to(dtype)
    return tuple(_cast(each, dtype) for each in value) if type(value) is tuple else value


def _caster(dtype: torch.dtype, everything: bool) -> Any:
    """A pre-hook that torch.compile can trace, since it runs inside blocks."""

    def cast(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if everything:
            return _cast(args, dtype), {name: _cast(value, dtype) for name, value in kwargs.items()}
        return _cast(args[:1], dtype) + args[1:], kwargs

    return cast


def _in_fp32(forward: Callable[..., Any], device: str, back: torch.dtype | None) -> Callable[..., Any]:
    """Run `forward` on fp32 inputs, without autocast. Given `back`, inputs of that dtype give results of it."""

    @functools.wraps(forward)
    def run(*args: Any, **kwargs: Any) -> Any:
        narrow = any(isinstance(each, torch.Tensor) and each.dtype is back for each in (*args, *kwargs.values()))
        with torch.autocast(device, enabled=False):
            wide = {name: _cast(value, torch.float32) for name, value in kwargs.items()}
            result = forward(*_cast(args, torch.float32), **wide)
        return _cast(result, back) if narrow and back is not None else result

    return run


def _is_torchs(module: nn.Module) -> bool:
    return type(module).__module__.startswith("torch.nn.")


def _hook_for(module: nn.Module, dtypes: Dtypes, is_block: bool, is_root: bool) -> Any:
    """The cast before a module that has half-precision weights, or that would fail on half-precision inputs."""
    half, torchs = dtypes.half, _is_torchs(module)
    assert half is not None
    direct = [id(each) for each in module.parameters(recurse=isinstance(module, torch.jit.ScriptModule))]
    layer = (torchs or next(module.children(), None) is None) and not is_root
    if any(dtypes.of[key] is half for key in direct):
        return _caster(half, everything=layer) if torchs or not dtypes.wide_stream else None
    if torchs and "Norm" not in type(module).__name__ and any(dtypes.of[key] is torch.float32 for key in direct):
        return _caster(torch.float32, everything=layer)
    if is_block and not dtypes.wide_stream:
        own = all(id(each) in dtypes.declared or id(each) in dtypes.made for each in module.parameters())
        return None if own else _caster(half, everything=False)
    return None


class Casts:
    """Casts where a tensor meets weights, not at the model's door: targets keep their precision."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._done: set[nn.Module] = set()
        self._patches = Patches()

    def attach(self, roots: Sequence[nn.Module], scopes: Sequence[Scope], dtypes: Dtypes) -> None:
        """Hook the modules that have not been hooked yet."""
        blocks = {scope.module for scope in scopes if scope.is_block}
        halves = (dtype for dtype in dtypes.of.values() if is_real(dtype) and dtype.itemsize == 2)
        half = dtypes.half or (next(halves, None) if dtypes.asked else None)
        if half is None:
            return

        def visit(name: str, module: nn.Module, in_block: bool) -> None:
            keys = {id(parameter) for parameter in module.parameters()}
            # A custom module that the user made fp32 does its own casts.
            stock = _is_torchs(module) or "Norm" in type(module).__name__
            whole = keys <= dtypes.asked or (stock and keys <= dtypes.made)
            if keys and whole and not isinstance(module, _CONTAINERS):
                if module not in self._done:
                    # Inside a block the result meets half-precision tensors, as a query meets the values.
                    back = half if in_block and not _ROUTER.search(name) else None
                    self._patches.replace(module, "forward", _in_fp32(module.forward, self._device.type, back))
                    self._done.add(module)
                return
            wanted = keys and dtypes.half and module not in self._done
            if wanted and (hook := _hook_for(module, dtypes, module in blocks, module in roots)):
                self._patches.add_hooks(nn.Module.register_forward_pre_hook(module, hook, with_kwargs=True))
                self._done.add(module)
            for part, child in () if isinstance(module, torch.jit.ScriptModule) else module.named_children():
                visit(part, child, in_block or module in blocks)

        for root in roots:
            visit("", root, False)

    def close(self) -> None:
        self._patches.close()
