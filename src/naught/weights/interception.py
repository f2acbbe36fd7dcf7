"""Makes transformers' own `from_pretrained` leave the weights in their files, as `naught.from_pretrained` does.

The caller is a program that knows nothing of this, and may never shard the model. So a model that runs or is saved
while its weights are still deferred reads them then, whole.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn

from naught.hardware import compute_device
from naught.patching import Patches
from naught.weights.cell import cell_of, view_of
from naught.weights.deferral import deferred, in_block, settle
from naught.weights.pretrained import stored_tensors
from naught.weights.recipe import materialize
from naught.weights.safetensors_file import SafetensorsFile

_HOOK = "_naught_first_forward"  # on the module, so that a deep copy has the handle of its own hook
_AUTOMATIC = ("auto", "balanced", "balanced_low_0", "sequential")


def defer_pretrained(modeling_utils: Any, wanted: Callable[[], bool]) -> Patches:
    """Defer each load for which `wanted()`, unless it is quantized, from pickles, or spread over named devices."""
    base, patches = modeling_utils.PreTrainedModel, Patches()
    stock = {name: vars(base)[name] for name in ("from_pretrained", "_load_pretrained_model", "save_pretrained")}
    loads: list[tuple[contextlib.ExitStack, bool]] = []  # the calls in progress, and whether each may defer

    @functools.wraps(stock["from_pretrained"].__func__)
    def from_pretrained(cls: type, *args: Any, **kwargs: Any) -> Any:
        devices = _devices(kwargs.get("device_map"))
        own_way = any(kwargs.get(name) for name in ("quantization_config", "gguf_file", "distributed_config"))
        defers = wanted() and not own_way and len(devices) <= 1 and not {"disk", "meta"} & devices
        if defers:
            kwargs.pop("device_map", None)
        with contextlib.ExitStack() as stack:
            loads.append((stack, defers))
            stack.callback(loads.pop)
            result = stock["from_pretrained"].__func__(cls, *args, **kwargs)
        model = result[0] if isinstance(result, tuple) else result
        if defers and devices and getattr(model, "hf_quantizer", None) is None:
            model.to(compute_device(None, ()) if (device := devices.pop()) in _AUTOMATIC else torch.device(device))
        for module in model.modules() if defers and _deferred_in(model) else ():
            if _HOOK not in vars(module):
                vars(module)[_HOOK] = module.register_forward_pre_hook(_before_first_forward)
        return result

    def load(model: Any, state_dict: Any, files: Any, load_config: Any, *args: Any, **kwargs: Any) -> Any:
        plain = state_dict is None and load_config.hf_quantizer is None and load_config.device_map is None
        if loads and loads[-1][1] and plain and files and all(str(file).endswith(".safetensors") for file in files):
            loads[-1][0].enter_context(deferred())  # until the missing weights are initialized and all are tied
            state_dict = stored_tensors(SafetensorsFile(file) for file in files)
        return stock["_load_pretrained_model"].__func__(model, state_dict, files, load_config, *args, **kwargs)

    @functools.wraps(stock["save_pretrained"])
    def save_pretrained(model: nn.Module, *args: Any, **kwargs: Any) -> Any:
        _read_whole(model)
        return stock["save_pretrained"](model, *args, **kwargs)

    for name, method in zip(stock, (classmethod(from_pretrained), staticmethod(load), save_pretrained), strict=True):
        patches.callback(setattr, base, name, stock[name])
        setattr(base, name, method)
    return patches


def remove_hooks(model: nn.Module) -> None:
    """For a model that is about to get its weights."""
    for module in model.modules():
        if (handle := vars(module).pop(_HOOK, None)) is not None:
            handle.remove()


def _devices(device_map: Any) -> set[Any]:
    return set(device_map.values()) if isinstance(device_map, Mapping) else {device_map} - {None}


def _deferred_in(module: nn.Module) -> list[nn.Parameter]:
    return [each for each in module.parameters() if cell_of(each) is not None]


@torch.compiler.disable
def _before_first_forward(module: nn.Module, args: Any) -> None:
    if _HOOK in vars(module) and not in_block():
        _read_whole(module)


def _read_whole(module: nn.Module) -> None:
    if any(_HOOK in vars(each) for each in module.modules()):
        remove_hooks(module)
        with torch.inference_mode(False), torch.no_grad():
            for parameter in _deferred_in(module):
                view = view_of(parameter)
                settle(parameter, view.of(materialize([view.recipe])[0]).to(parameter.device))
