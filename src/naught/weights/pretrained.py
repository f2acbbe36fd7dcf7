"""`from_pretrained`: a Hugging Face model whose parameters stay in their safetensors files until `shard`.

transformers does the loading, but from deferred tensors, so its renaming, fusing, casting and tying are recorded.
"""

import json
import logging
import os
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from torch import nn

from naught.errors import CheckpointError, ConfigError, NaughtError, NaughtWarning, require
from naught.weights.cell import Cell
from naught.weights.deferral import deferred, wrap
from naught.weights.prequantized import as_matrices, is_bitsandbytes, take_saved_quantization
from naught.weights.quantizing import quantize
from naught.weights.recipe import CPU, FromFile
from naught.weights.safetensors_file import SafetensorsFile

_HUB_OPTIONS = ("revision", "subfolder", "cache_dir", "token", "local_files_only", "force_download")
_MODEL_OPTIONS = ("attn_implementation", "experts_implementation", "key_mapping", "kernel_config")


def from_pretrained(
    name_or_folder: str | os.PathLike[str],
    model_class: type | str | None = None,
    *,
    dtype: torch.dtype | str = "auto",
    ignore_mismatched_sizes: bool = False,
    trust_remote_code: bool = False,
    use_kernels: bool | None = False,
    quantization_config: Any = None,
    **options: Any,
) -> Any:
    """Return the model that transformers would load, with deferred parameters: `shard` reads each rank's share.

    `model_class` is a class of transformers, an Auto class too, or its name; by default the config's architecture.
    `options` are fields of the config to override, transformers' `attn_implementation`, `experts_implementation`,
    `key_mapping` and `kernel_config`, and the hub's `revision`, `subfolder`, `cache_dir`, `token`, `local_files_only`
    and `force_download`.

    `use_kernels` is transformers' switch for kernels from the hub, and None leaves the choice to it. It is off by
    default, since transformers downloads them at the first `train()` or `eval()` on a GPU, in the middle of a run.

    `quantization_config` is transformers' `BitsAndBytesConfig` or `TorchAoConfig`. `shard` then quantizes each linear
    layer's weight as it reads it.
    """
    transformers = require("transformers", "transformers", "naught.from_pretrained")
    name = os.fspath(name_or_folder)
    dtype = _dtype(options.pop("torch_dtype", dtype))
    hub = {key: options.pop(key) for key in _HUB_OPTIONS if key in options}
    loading = {key: options.pop(key) for key in _MODEL_OPTIONS if key in options}
    if use_kernels is not None:
        loading["use_kernels"] = use_kernels
    config = _config(name, hub, trust_remote_code, options)
    saved = take_saved_quantization(config, quantization_config)
    chosen, config = _model_class(name, config, model_class, hub, trust_remote_code)
    stored = stored_tensors(_weight_files(name, config, hub))
    if saved is not None:
        stored, quantization_config = as_matrices(name, stored, config.dtype or torch.float16), saved

    with _own_report() as report, deferred():
        try:
            model, found = chosen.from_pretrained(
                None,
                config=config,
                state_dict=stored,
                dtype=dtype,
                ignore_mismatched_sizes=True,
                output_loading_info=True,
                generation_config=_generation_config(name, config, hub) if chosen.can_generate() else None,
                **loading,
            )
        except RuntimeError as error:
            if isinstance(error, NaughtError) or not report:
                raise
            raise CheckpointError(f"The weights of {name} do not fit {chosen.__name__}:\n{report[0]}") from error
    for module in model.modules():
        if isinstance(module, transformers.PreTrainedModel) and module.config is model.config:
            module.name_or_path = module.config.name_or_path = name
    _report(name, model, found, ignore_mismatched_sizes)
    if quantization_config is not None:
        quantize(model, quantization_config)
    return model


def _dtype(dtype: Any) -> torch.dtype | str:
    short = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}
    found = getattr(torch, short.get(dtype, dtype), None) if isinstance(dtype, str) else dtype
    if isinstance(found, torch.dtype) and found.is_floating_point:
        return found
    if dtype in ("auto", None):
        return "auto"
    raise ConfigError(f'dtype={dtype!r} is not a floating-point dtype. Give one such as torch.bfloat16, or "auto".')


def _config(name: str, hub: dict[str, Any], trust_remote_code: bool, overrides: dict[str, Any]) -> Any:
    from transformers import AutoConfig

    folder = Path(name, hub.get("subfolder") or "")
    if folder.is_dir() and not (folder / "config.json").exists():
        advice = "Give a folder that save_pretrained or naught.export wrote."
        if (folder / "adapter_config.json").exists():
            advice = "It holds a peft adapter: load its base model, then call peft.PeftModel.from_pretrained on that."
        raise CheckpointError(f"{folder} has no config.json. {advice}")
    try:
        config, unused = AutoConfig.from_pretrained(
            name, return_unused_kwargs=True, trust_remote_code=trust_remote_code, **hub, **overrides
        )
    except (OSError, ValueError) as error:
        raise CheckpointError(
            f"Cannot read a model's config from {name!r}, as a folder or as a name on the hub: {error}"
        ) from error
    if unknown := [key for key in overrides if key in unused]:
        raise ConfigError(
            f"{_some(unknown)}: neither a field of {type(config).__name__} nor an option of naught.from_pretrained. "
            "Check the spelling. naught.shard decides where the weights go."
        )
    if getattr(config, "quantization_config", None) and not is_bitsandbytes(config):
        raise ConfigError(
            f"{name} is quantized, but not by bitsandbytes, whose files alone naught reads. Use an unquantized copy, "
            "with quantization_config or --base-precision for QLoRA."
        )
    return config


def _model_class(name: str, config: Any, given: Any, hub: dict[str, Any], trust_remote_code: bool) -> tuple[Any, Any]:
    """The concrete class, and the part of the config that it takes."""
    import transformers
    from transformers.dynamic_module_utils import get_class_from_dynamic_module

    advice = 'Name the class: naught.from_pretrained(..., model_class="AutoModelForCausalLM"), for example.'
    if given is None and not config.architectures:
        raise ConfigError(f"The config of {name} names no architecture. {advice}")
    chosen = given or config.architectures[0]
    label = chosen if isinstance(chosen, str) else getattr(chosen, "__name__", repr(chosen))
    if trust_remote_code:
        for auto, reference in getattr(config, "auto_map", {}).items():
            if auto == label or (chosen == label and str(reference).endswith(f".{label}")):
                return get_class_from_dynamic_module(reference, name, **hub), config
    if isinstance(chosen, str):
        chosen = getattr(transformers, chosen, None)
    if choices := getattr(chosen, "_model_mapping", None):
        if type(config) not in choices:
            raise ConfigError(f"{label} has no model for the {type(config).__name__} of {name}. {advice}")
        chosen = choices[type(config)]
        if isinstance(chosen, tuple):
            chosen = next((each for each in chosen if each.__name__ in (config.architectures or ())), chosen[0])
    if not (isinstance(chosen, type) and issubclass(chosen, transformers.PreTrainedModel)):
        if hasattr(config, "auto_map") and not trust_remote_code:
            advice = f"If {name} brings its own code and you trust it, pass trust_remote_code=True."
        raise ConfigError(f"{label} is not a model class of transformers {transformers.__version__}. {advice}")
    for part in (config, config.get_text_config()):
        if isinstance(part, getattr(chosen, "config_class", None) or object):
            return chosen, part
    raise ConfigError(f"{label} does not take the {type(config).__name__} of {name}. {advice}")


def _generation_config(name: str, config: Any, hub: dict[str, Any]) -> Any:
    from transformers import GenerationConfig

    with suppress(OSError):
        return GenerationConfig.from_pretrained(name, **hub)
    # Older checkpoints keep these settings in config.json, from which the model's config drops them.
    return GenerationConfig.from_pretrained(name, config_file_name="config.json", _from_model_config=True, **hub)


def stored_tensors(files: Iterable[SafetensorsFile]) -> dict[str, torch.Tensor]:
    """The files' tensors as deferred ones."""
    tensors: dict[str, torch.Tensor] = {}
    for file in files:
        for key, entry in file.entries.items():
            like = torch.empty(entry.shape, dtype=entry.dtype, device="meta")
            tensors[key] = wrap(Cell(FromFile(file, key)), like, CPU)
    return tensors


def _weight_files(name: str, config: Any, hub: dict[str, Any]) -> list[SafetensorsFile]:
    from transformers.utils import cached_file

    def find(filename: str) -> str | None:
        try:
            return cached_file(name, filename, _raise_exceptions_for_missing_entries=False, **hub)
        except OSError as error:
            raise CheckpointError(f"Cannot get {filename} of {name}: {error}") from error

    named = getattr(config, "transformers_weights", None)
    path = find(named) if named else find("model.safetensors") or find("model.safetensors.index.json")
    if path is None:
        pickles = sorted(file.name for file in Path(name, hub.get("subfolder") or "").glob("*.bin"))
        has = f"only pickled weights ({_some(pickles)})" if pickles else "no model.safetensors and no index of shards"
        raise CheckpointError(
            f"{name} has {has}. naught does not read pickles such as pytorch_model.bin, since that can run code. If "
            "you trust one, convert it: load it with transformers' from_pretrained, then call save_pretrained."
        )
    if not path.endswith(".json"):
        extras = [find(filename) for filename in getattr(type(config), "extra_files", ())]
        return [SafetensorsFile(each) for each in (path, *extras) if each]

    try:
        places = json.loads(Path(path).read_text(encoding="utf-8-sig"))["weight_map"]
        filenames = sorted({os.fspath(filename) for filename in places.values()})
    except (OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise CheckpointError(f"{path} is not a valid index of shards. Copy or download it again.") from error
    files = {}
    for filename in filenames:
        if (shard := find(filename)) is None:
            raise CheckpointError(f"{filename} is listed in {path}, but missing. Copy or download it again.")
        files[filename] = SafetensorsFile(shard)
    if absent := [key for key, filename in places.items() if key not in files[filename].entries]:
        raise CheckpointError(f"{path} lists {_some(absent)}, which its shards lack. Are they from different saves?")
    return list(files.values())


@contextmanager
def _own_report() -> Iterator[list[str]]:
    """Hold back transformers' table of keys, which `_report` replaces, and its progress bar: nothing is read yet."""
    from transformers.utils import logging as their_logging

    held: list[str] = []

    def passes(record: logging.LogRecord) -> bool:
        if "LOAD REPORT" in str(record.msg):
            held.append(record.getMessage())
            return False
        return True

    logger = logging.getLogger("transformers.modeling_utils")
    set_bar_hook = getattr(their_logging, "set_tqdm_hook", lambda hook: None)  # Early versions 5 have none.
    logger.addFilter(passes)
    bar_hook = set_bar_hook(lambda bar, args, kwargs: bar(*args, **kwargs | {"disable": True}))
    try:
        yield held
    finally:
        logger.removeFilter(passes)
        set_bar_hook(bar_hook)


def _report(name: str, model: nn.Module, found: dict[str, Any], ignore_mismatched_sizes: bool) -> None:
    kind = type(model).__name__
    misshapen = [
        f"{key} ({tuple(stored)} in the file, {tuple(wanted)} in the model)"
        for key, stored, wanted in found["mismatched_keys"]
    ]
    if misshapen and not ignore_mismatched_sizes:
        raise CheckpointError(
            f"The weights of {name} do not fit {kind}: {_some(misshapen)}. Check the config and its overrides, or "
            "pass ignore_mismatched_sizes=True to initialize these anew."
        )
    for keys, problem in (
        (found["missing_keys"], f"Missing from {name}, so newly initialized in {kind}"),
        (misshapen, f"Misshapen in {name}, so newly initialized in {kind}"),
        (found["unexpected_keys"], f"Unexpected in {name}, so not used by {kind}"),
    ):
        if keys:
            warnings.warn(f"{problem}: {_some(keys)}.", NaughtWarning, stacklevel=3)


def _some(names: Iterable[str], limit: int = 12) -> str:
    ordered = sorted(names)
    return ", ".join(ordered[:limit]) + (f" and {len(ordered) - limit} more" if len(ordered) > limit else "")
