"""Parses the folder of one tag that DeepSpeed's `save_checkpoint` wrote.

Note [DeepSpeed's partitions]
`param_shapes` lists the trained parameters by flat group, and each rank's optimizer file has flat tensors for each
group: the master weights, and each optimizer state. Under ZeRO-1 and ZeRO-2 the ranks' tensors, end to end, are the
group's parameters, each followed by any alignment padding. Under ZeRO-3 each rank has ceil(numel / ranks) elements of
every parameter, and the same share of each frozen parameter in a model file of its own.
"""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from naught.checkpoint.foreign.archive import Archive, FileTensor, in_memory
from naught.checkpoint.foreign.saved import Concatenated, Saved, SavedOptimizer, Scattered, original_name, scattered
from naught.checkpoint.state.stateful import EXTRA_STATE
from naught.errors import CheckpointError
from naught.layout import Span

MODEL_FILES = "*_model_states.pt"
_SPLIT = re.compile(r"layer_\d+|expp_rank_|mp_rank_(?!00_)")
_COUNTERS = ("global_steps", "global_samples", "skipped_steps")
# DeepSpeed writes the user's `client_state` among these entries of its own.
_OWN = {
    *_COUNTERS,
    *("module", "buffer_names", "optimizer", "param_shapes", "frozen_param_shapes", "shared_params", "lr_scheduler"),
    *("frozen_param_fragments", "data_sampler", "random_ltd", "sparse_tensor_module_names", "csr_tensor_module_names"),
    *("dp_world_size", "mp_world_size", "ds_config", "ds_version", "checkpoint_parallel_dimensions"),
    "universal_checkpoint_info",
}
Shapes = Mapping[str, Sequence[int]]


def parse(folder: Path) -> Saved:
    for path in (path for path in sorted(folder.glob("*.pt")) if _SPLIT.search(path.name)):
        raise CheckpointError(
            f"{folder} has {path.name}, so the model was split by DeepSpeed's tensor, pipeline or expert parallelism. "
            "naught reads data-parallel checkpoints alone. Save the whole weights with save_16bit_model instead."
        )
    if (folder / "offloaded_tensors").exists():
        raise CheckpointError(
            f"{folder} was saved with NVMe offload, whose swap files naught does not read. Save the whole weights with "
            "save_16bit_model instead."
        )
    sharded = any(folder.glob(f"zero_pp_rank_{MODEL_FILES}"))
    first = Archive(folder / f"{'zero_pp_rank_0_' * sharded}mp_rank_00_model_states.pt")
    model = first.contents
    saved = Saved({"deepspeed": str(model.get("ds_version"))}, {"ranks": model["dp_world_size"]}, [first])
    saved.skipped = model["skipped_steps"]
    saved.extra = in_memory(
        {
            "step": model["global_steps"],
            "counters": {name: model.get(name, 0) for name in _COUNTERS},
            "scheduler": model.get("lr_scheduler"),
            "client_state": {name: value for name, value in model.items() if name not in _OWN},
        }
    )
    weights = _unsharded_weights(model, sharded)
    if sharded and model.get("frozen_param_shapes"):
        weights |= _frozen_weights(folder, saved, model)
    if model.get("param_shapes") and (sharded or any(folder.glob("*_optim_states.pt"))):
        weights |= _partitioned(folder, saved, model["param_shapes"], sharded)
    elif model.get("param_shapes"):
        saved.unreadable = "its *_optim_states.pt files are missing"
    elif "param_groups" in (model.get("optimizer") or ()):
        saved.optimizers = [SavedOptimizer.of_state_dict(model["optimizer"])]
    elif model.get("optimizer"):
        saved.unreadable = "without ZeRO, DeepSpeed saves 16-bit training's optimizer with no names of parameters"
    tied = (model.get("shared_params") or {}).items()
    weights |= {
        name: weights[source] for name, source in tied if source in weights and math.prod(weights[source].shape)
    }
    saved.weights = {original_name(name): value for name, value in weights.items()}
    return saved


def _unsharded_weights(model: Mapping[str, Any], sharded: bool) -> dict[str, Any]:
    """Under ZeRO-3 the `state_dict` has empty tensors for the parameters. Tied names point to the same bytes."""
    weights: dict[str, Any] = {}
    seen: dict[FileTensor, Scattered] = {}
    buffers = set(map(original_name, model.get("buffer_names") or ()))
    for name, value in model["module"].items():
        if not sharded or original_name(name) in buffers or name.endswith(EXTRA_STATE):
            shares = isinstance(value, FileTensor) and value.numel
            weights[name] = seen.setdefault(value, scattered(value)) if shares else scattered(value)
    return weights


def _frozen_weights(folder: Path, saved: Saved, model: Mapping[str, Any]) -> dict[str, Scattered]:
    ranks = range(1, model["dp_world_size"])
    saved.archives += [Archive(folder / f"zero_pp_rank_{rank}_mp_rank_00_model_states.pt") for rank in ranks]
    fragments = [archive.contents["frozen_param_fragments"] for archive in saved.archives]
    return {
        name: next(_cut([each[name] for each in fragments], {name: shape}, None, True))
        for name, shape in model["frozen_param_shapes"].items()
    }


def _cut(flats: Sequence[FileTensor], shapes: Shapes, paddings: Any, sharded: bool) -> Iterator[Scattered]:
    """Yield each parameter of a group, from the ranks' flat tensors. See Note [DeepSpeed's partitions]."""
    joined, start = Concatenated([(flat, Span(0, flat.numel)) for flat in flats]), 0
    if len({flat.dtype for flat in flats}) > 1:
        raise ValueError("the ranks' partitions differ in dtype")
    for (name, shape), padding in zip(shapes.items(), paddings or [0] * len(shapes), strict=True):
        numel = math.prod(shape)
        if sharded:
            share = Span(start, start := start + -(-numel // len(flats)))
            fits = all(share.stop <= flat.numel for flat in flats)
            elements = Concatenated([(flat, share) for flat in flats])
        else:
            span, start = Span(start, start + numel), start + numel + padding
            fits = span.stop <= joined.starts[-1]
            elements = joined.cut(span) if fits else joined
        if not fits:
            raise ValueError(f"the ranks' partitions are too short for {name}")
        yield Scattered.whole(flats[0].dtype, shape, elements)


def _partitioned(folder: Path, saved: Saved, groups: Sequence[Shapes], sharded: bool) -> dict[str, Scattered]:
    """Return the master weights, and add the optimizer to `saved`."""
    prefix = "bf16_" * any(folder.glob("bf16_*_optim_states.pt"))

    def of_rank(rank: int) -> Mapping[str, Any]:
        saved.archives.append(Archive(folder / f"{prefix}zero_pp_rank_{rank}_mp_rank_00_optim_states.pt"))
        return saved.archives[-1].contents["optimizer_state_dict"]

    first = of_rank(0)
    count = max(count) if isinstance(count := first["partition_count"], list) else count
    ranks = [first, *map(of_rank, range(1, count))]
    saved.layout["stage"] = in_memory(first.get("zero_stage", 1))
    saved.loss_scale = _loss_scale(in_memory(first.get("loss_scaler")))
    inner = [_by_flat_group(each["optimizer_state_dict" if sharded else "base_optimizer_state"]) for each in ranks]
    options, group_of, _ = inner[0]
    optimizer = SavedOptimizer(in_memory(options))
    masters: dict[str, Scattered] = {}
    paddings = first.get("param_alignment_paddings") or [None] * len(groups)
    for index, (shapes, padding, group) in enumerate(zip(groups, paddings, group_of, strict=True)):
        flats = [each["fp32_flat_groups" if sharded else "single_partition_of_fp32_groups"][index] for each in ranks]
        masters |= dict(zip(shapes, _cut(flats, shapes, padding, sharded), strict=True))
        names, states = list(map(original_name, shapes)), [by_group[index] for _, _, by_group in inner]
        spare = (first.get("group_paddings") or [0] * len(groups))[index]  # which the states have and the masters lack
        optimizer.members |= dict.fromkeys(names, group)
        for key, value in states[0].items():
            values: Iterable[Any] = ()
            if not isinstance(value, FileTensor) or not value.shape:
                values = [in_memory(value)] * len(names)
            elif len(value.shape) > 1 or not 0 <= value.numel - flats[0].numel <= spare:
                saved.unreadable = f"its state {key!r} is neither a number nor one value for each element"
            else:
                values = _cut([each[key] for each in states], shapes, padding, sharded)
            for name, own in zip(names, values, strict=False):
                optimizer.state.setdefault(name, {})[key] = own
    saved.optimizers = [] if saved.unreadable else [optimizer]
    return masters


def _by_flat_group(inner: Any) -> tuple[list[dict[str, Any]], list[int], list[Mapping[str, Any]]]:
    """The options of the optimizer's groups; and for each flat group, the optimizer's group and its state."""
    if isinstance(inner, list):  # an "elastic" checkpoint, which has the states alone
        return [{} for _ in inner], list(range(len(inner))), inner
    groups = inner["param_groups"]
    flats = [(index, flat) for index, group in enumerate(groups) for flat in group["params"]]
    options = [{name: value for name, value in group.items() if name != "params"} for group in groups]
    return options, [index for index, _ in flats], [inner["state"].get(flat, {}) for _, flat in flats]


def _loss_scale(scaler: Mapping[str, Any] | None) -> dict[str, Any] | None:
    if not scaler or "last_overflow_iter" not in scaler:  # a fixed scale is the config's
        return None
    return {
        "value": float(scaler["cur_scale"]),
        "calm": (scaler["cur_iter"] - scaler["last_overflow_iter"] - 1) % scaler["scale_window"],
        "overflows": scaler["delayed_shift"] - scaler["cur_hysteresis"],
    }
