"""Describes an export: its files, and the model tensor that each exported tensor is a range of.

It is plain data, so a checkpoint keeps it and can be exported without the model's code. transformers and peft choose
the names: they are given meta tensors, and the views that they return show each exported tensor's source.
"""

from __future__ import annotations

import contextlib
import copy
import sys
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch

from naught import private
from naught.checkpoint.format.files import DTYPE_NAMES
from naught.checkpoint.state.stateful import Model, key_of
from naught.checkpoint.state.validation import some
from naught.errors import CheckpointError, RankError
from naught.quantized import packed_linear

Tensors = dict[str, torch.Tensor]


def describe(index: int, model: Model) -> tuple[dict[str, Any], Tensors]:
    """Return the description, and by key the tensors in it that the model does not have but computes.

    All ranks call it, followed by a barrier, since peft may run a part of the model. A model that cannot be exported
    must still be saved, so its description then holds the error message.
    """
    sources = _Sources(index, model)
    module = getattr(model.module, "_orig_mod", model.module)
    try:
        with tempfile.TemporaryDirectory() as scratch, torch.no_grad():
            if _is(module, "peft", "PeftModel"):
                weights = _adapters(module, sources, Path(scratch))
            elif _is(module, "transformers", "PreTrainedModel"):
                weights = _pretrained(module, sources, Path(scratch))
            else:
                weights = {"model.safetensors": sources.locate(sources.state)}
            found = sorted(path for path in Path(scratch).rglob("*") if path.is_file())
            texts = {path.relative_to(scratch).as_posix(): path.read_text(encoding="utf-8") for path in found}
    except RankError:
        raise
    except Exception as error:
        return {"refused": f"This {type(module).__name__} cannot be exported: {error}"}, {}
    if "model.safetensors" in weights and any(map(packed_linear, module.modules())):
        problem = f"This {type(module).__name__} has quantized weights, so it cannot be exported whole."
        return {"refused": f"{problem} Train a peft adapter, which is exported alone, or use naught.save."}, {}
    notes = []
    if sources.omitted:
        notes.append(f"The export leaves out {some(sources.omitted)}: safetensors holds dense tensors alone.")
    exported = {entry["tensor"] for entries in weights.values() for entry in entries.values()}
    lost = [
        w.name for w in dict.fromkeys(model.weights.values()) if w.parameter.requires_grad and w.key not in exported
    ]
    if lost and not sources.computed and "model.safetensors" not in weights:
        notes.append(
            f"{some(lost)}: trainable, but no part of an adapter, so not exported. Use peft's modules_to_save."
        )
    return {"texts": texts, "weights": weights, "notes": notes}, sources.computed


def _is(module: Any, package: str, kind: str) -> bool:
    """`isinstance` by class name, which avoids importing a package that the user has not imported."""
    return package in sys.modules and any(
        base.__name__ == kind and base.__module__.startswith(f"{package}.") for base in type(module).__mro__
    )


class _Sources:
    """A state_dict of meta tensors. They and their views can be traced back to checkpoint keys."""

    def __init__(self, index: int, model: Model) -> None:
        self._index = index
        self.state: Tensors = {}
        self.computed: Tensors = {}
        self.omitted: list[str] = []
        made: Tensors = {}
        for name in model.listed:
            if (weight := model.weights.get(name)) is not None:
                key, shape, dtype = weight.key, weight.shape, weight.given_dtype
            elif _is_storable(buffer := model.buffers[name]):
                key, shape, dtype = key_of(index, name), buffer.shape, buffer.dtype
            else:
                self.omitted.append(name)
                continue
            self.state[name] = made.setdefault(key, torch.empty(shape, dtype=dtype, device="meta"))
        self._keys = {tensor.untyped_storage(): key for key, tensor in made.items()}

    def locate(self, state: Mapping[str, torch.Tensor]) -> dict[str, Any]:
        """Describe each tensor as a row-major range of the tensor under a checkpoint key."""
        found = {}
        for name, tensor in state.items():
            if not tensor.is_meta:
                key = f"export/{self._index}/{len(self.computed)}"
                self.computed[key] = tensor = tensor.detach().clone(memory_format=torch.contiguous_format)
            elif tensor.is_contiguous() and tensor.untyped_storage() in self._keys:
                key = self._keys[tensor.untyped_storage()]
            else:
                raise CheckpointError(
                    f"{name} is computed from several weights, so it cannot be exported piece by piece. Load the "
                    "checkpoint into a model that is not sharded, and call its save_pretrained."
                )
            dtype, start = DTYPE_NAMES[tensor.dtype], tensor.storage_offset()
            found[name] = {"tensor": key, "start": start, "shape": list(tensor.shape), "dtype": dtype}
        return found


def _is_storable(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.layout is torch.strided and value.dtype in DTYPE_NAMES


def _without_copies() -> Any:
    """A context in which `clone` and `contiguous` return views, so that the result can still be traced."""

    def handle(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if private.operator_name(operator) == "clone" and args[0].is_meta:
            return args[0].view_as(args[0])
        return operator(*args, **kwargs)

    return private.dispatch_mode(handle)


def _pretrained(module: Any, sources: _Sources, scratch: Path) -> dict[str, Any]:
    if getattr(module, "_hf_peft_config_loaded", False):
        return _adapters(module, sources, scratch, prefix="base_model.model.")
    from transformers.core_model_loading import revert_weight_conversion
    from transformers.dynamic_module_utils import custom_object_save

    state = dict(sources.state)
    for name in getattr(module, "_keys_to_ignore_on_save", None) or ():
        state.pop(name, None)
    tied = getattr(module, "all_tied_weights_keys", None) or {}
    for name, source in tied.items():
        if name != source and name in state and state[name] is state.get(source):
            del state[name]
    config = copy.deepcopy(module.config)
    config.architectures = [type(module).__name__]
    config.dtype = next((tensor.dtype for tensor in state.values() if tensor.is_floating_point()), config.dtype)
    if getattr(module, "_auto_class", None) is not None:
        custom_object_save(module, scratch, config=config)
    config.save_pretrained(scratch)
    if module.can_generate() and module.generation_config is not None:
        # Its own save_pretrained refuses settings that it loads without complaint.
        module.generation_config.to_json_file(scratch / "generation_config.json", use_diff=True)
    try:
        with _without_copies():
            return {"model.safetensors": sources.locate(revert_weight_conversion(module, dict(state)))}
    except Exception:  # the hub's layout transposes or interleaves; transformers reads the model's own as well
        return {"model.safetensors": sources.locate(state)}


def _adapters(module: Any, sources: _Sources, scratch: Path, prefix: str = "") -> dict[str, Any]:
    from peft import get_peft_model_state_dict

    base = module.get_base_model() if hasattr(module, "get_base_model") else module
    weights = {}
    for adapter, given in module.peft_config.items():
        config, place = copy.deepcopy(given), "" if adapter == "default" else f"{adapter}/"
        config.inference_mode = True
        config.base_model_name_or_path = config.base_model_name_or_path or getattr(base, "name_or_path", None) or None
        mapping = {"base_model_class": type(base).__name__, "parent_library": type(base).__module__}
        config.save_pretrained(str(scratch / place), auto_mapping_dict=None if config.task_type else mapping)
        embeddings = _embeddings_resized(base, config)
        with torch.random.fork_rng(devices=[]), _allow_state_dict(module.modules()):
            state = get_peft_model_state_dict(module, dict(sources.state), adapter, save_embedding_layers=embeddings)
        weights[f"{place}adapter_model.safetensors"] = sources.locate({prefix + k: v for k, v in state.items()})
    return weights


@contextlib.contextmanager
def _allow_state_dict(modules: Iterable[torch.nn.Module]) -> Iterator[None]:
    """peft calls `state_dict()` on submodules to learn their names, which a sharded module would refuse."""
    changed = [module for module in modules if "state_dict" not in vars(module)]
    for module in changed:
        vars(module)["state_dict"] = partial(module.state_dict, keep_vars=True)
    try:
        yield
    finally:
        for module in changed:
            del vars(module)["state_dict"]


def _embeddings_resized(base: Any, config: Any) -> bool:
    """Whether the base model's embeddings were resized. peft's own test would ask the hub, at every save."""
    size = getattr(getattr(base, "config", None), "vocab_size", None)
    if size is None or not config.base_model_name_or_path:
        return False
    try:
        return (
            type(base.config).from_pretrained(config.base_model_name_or_path, local_files_only=True).vocab_size != size
        )
    except (OSError, ValueError):
        return False
