"""The public functions. Every rank makes each call, in the same order, unless its docstring says that it is local."""

from __future__ import annotations

import contextlib
import math
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import torch
from torch import nn

from naught.activations import cross_entropy
from naught.checkpoint import loading, saving
from naught.checkpoint.background import Saving
from naught.checkpoint.background import finish as finish_saving
from naught.checkpoint.export.writer import export as export_weights
from naught.config import Config, Precision
from naught.engine import eviction, streaming
from naught.engine.changes import shard_if_added
from naught.engine.engine import Engine
from naught.engine.lookup import Models, engine_of, extend, infos_of
from naught.engine.report import Report, report_on
from naught.engine.validation import listed, validate
from naught.errors import UsageError
from naught.pipeline import entry
from naught.quantized import packing
from naught.sequence import operations
from naught.sequence.attention import sequence_attention as sequence_attention
from naught.sequence.parts import Parts
from naught.sequence.tensor import SplitTensor
from naught.weights import deferred as deferred
from naught.weights import from_pretrained as from_pretrained
from naught.weights.interception import remove_hooks
from naught.zero import full
from naught.zero.guard import find_info
from naught.zero.loss_scale import LossScaler

M = TypeVar("M", bound=Models)
Opt = TypeVar("Opt")
Optimizers = torch.optim.Optimizer | Sequence[torch.optim.Optimizer] | None


def shard(model: M, optimizer: Opt = None, config: Config | None = None, **fields: Any) -> tuple[M, Opt]:  # type: ignore[assignment]
    """Partition a model's states over the ranks, in place, and return `model` and `optimizer` as they were given.

    Either may be a list. The keywords are the fields of `Config`, and replace those of `config`.
    A second call for a sharded model takes on a new optimizer, or the parameters of a module around the model.
    """
    with torch.inference_mode(False):
        if not extend(model, optimizer, config, fields):
            with packing(model):
                spec, groups = validate(model, optimizer, config, fields, entry.arrange)
            for _, root in spec.roots:
                remove_hooks(root)
            entry.connect(Engine(spec, groups), spec)
    return model, optimizer


def backward(model: Models, loss: torch.Tensor, **options: Any) -> None:
    """`loss.backward(**options)` at any precision. fp16 needs it, for the loss scale."""
    LossScaler.backward([engine.states.scaler for engine in infos_of(model, local=True)], loss, **options)


def forward_backward(model: M, loss_fn: Callable[[M, Any], torch.Tensor], micro_batches: Iterable[Any]) -> torch.Tensor:
    """Add the gradient of the mean of `loss_fn(model, batch)`, and return this data rank's mean, detached.

    Under `torch.no_grad()` it only evaluates. With `pipeline_parallel`, every chunk calls `loss_fn` for itself.
    With `round_size`, that many micro-batches run through a unit before the next.
    Without micro-batches the mean is NaN, and the rank only serves the others.
    """
    return entry.forward_backward(list(infos_of(model)), lambda batch: loss_fn(model, batch), micro_batches)


def chunked_cross_entropy(hidden: torch.Tensor, head: nn.Module, labels: torch.Tensor) -> torch.Tensor:
    """Return the mean cross-entropy of `head(hidden)` against `labels` without ever holding the whole logits.

    `hidden` is (..., width) and `labels` is (...), already shifted. Labels of -100 are left out. Local, but for the
    tensor ranks that split the head and the ranks that share the sequences.
    """
    info = find_info(head.weight) if isinstance(head, nn.Linear) else None
    share = info.engine.tensor.vocabulary(head) if info is not None and info.split and info.engine.tensor else None
    if share is None and info is not None and info.split:
        raise UsageError(f'chunked_cross_entropy needs {info.name} whole, or split as "colwise_gather_output".')
    if isinstance(hidden, SplitTensor):
        cross_entropy.check_arguments(hidden, head, labels)
        if isinstance(parts := hidden.content(), Parts) and len(parts.features) == 1:
            return operations.chunked_cross_entropy(parts, head, labels, share)
        hidden = hidden.whole()
    return cross_entropy.chunked_cross_entropy(hidden, head, labels, share)


def clip_grad_norm_(model: Models, max_norm: float) -> torch.Tensor:
    """Scale the gradients so that their global 2-norm is at most `max_norm`, and return the norm that they had."""
    norm, engine = _clip(model, max_norm)
    return torch.full((), norm if not norm > torch.finfo().max else math.inf, device=engine.device)


def clip_gradients(model: Models, max_norm: float) -> float:
    """`clip_grad_norm_` for naught's own loops. To read the norm from a tensor would be a second wait for a GPU."""
    return _clip(model, max_norm)[0]


def _clip(model: Models, max_norm: float) -> tuple[float, Engine]:
    if not float(max_norm) >= 0:
        raise UsageError(f"max_norm must be 0 or more, not {max_norm!r}. Pass math.inf to measure without clipping.")
    found = infos_of(model)
    for engine in found:
        engine.states.finalize("naught.clip_grad_norm_()")
    norm = math.sqrt(sum(engine.states.grad_sync.squared_norm(infos) for engine, infos in found.items()))
    if math.isfinite(norm) and (factor := float(max_norm) / (norm + 1e-6)) < 1:
        for engine, infos in found.items():
            engine.states.grad_sync.scale(infos, factor)
    return norm, engine


def full_state_dict(model: Models, rank: int | None = None) -> Any:
    """Return whole CPU tensors under their original names, at master precision, with rank 0's buffers.

    Given `rank`, the other ranks get `{}`. For a list of models, it returns a list.
    """
    if not isinstance(model, nn.Module):
        return [full_state_dict(each, rank) for each in listed(model, nn.Module, "The model")]
    for engine in infos_of(model):
        engine.barrier(f"naught.full_state_dict(rank={rank})")
        engine.share_buffers()
    world = engine.groups.world
    if rank is not None and rank not in range(world.size):
        raise UsageError(f"rank={rank!r}, but the ranks are 0 to {world.size - 1}.")
    cpu = torch.device("cpu")
    keep = rank is None or rank == world.rank
    state, made = model.state_dict(keep_vars=True), {}
    buffers = {id(buffer) for buffer in model.buffers() if buffer.layout is torch.strided}
    for name, value in state.items():
        if id(value) in made:
            pass
        elif isinstance(value, torch.Tensor) and (info := find_info(value)) is not None:
            weight = info.engine.weights.full_weight(info, cpu if keep else None)
            frozen = not (info.flat.trainable or info.parameter.requires_grad)
            made[id(value)] = weight.to(info.given_dtype) if frozen and weight is not None else weight
        elif id(value) in buffers:
            made[id(value)] = full.broadcast(engine.comms.world, value, cpu)
        elif isinstance(value, torch.Tensor):
            made[id(value)] = value.detach().to(cpu, copy=True)
        state[name] = made.get(id(value), value)
    return state if keep else {}


def named_weights(model: nn.Module, merge: bool = False) -> Iterator[tuple[str, torch.Tensor]]:
    """Yield each parameter's name with a whole copy of it, one at a time, on the device and in the compute dtype.

    Every rank iterates to the end. With `merge`, a peft model gives the names and values of `merge_and_unload()`, and
    stays as it is.
    """
    return streaming.named_weights(model, merge)


def offload_states(model: Models, include: Iterable[str] | None = None, pin_memory: bool = True) -> None:
    """Move model states from the GPU to CPU memory until `reload_states`. Meanwhile the model runs, but cannot train.

    `include` is some of "parameters", "gradients" and "optimizer", which has the master weights; by default all.
    Parameters move only where they are sharded. On a CPU nothing moves.
    """
    kinds = set(eviction.STATE_KINDS if include is None else [include] if isinstance(include, str) else include)
    for kind in kinds.difference(eviction.STATE_KINDS):
        raise UsageError(f"include has {kind!r}, which is not one of {', '.join(map(repr, eviction.STATE_KINDS))}.")
    for engine in infos_of(model):
        eviction.offload(engine, kinds, pin_memory)


def reload_states(model: Models) -> None:
    """Bring back to the GPU all that `offload_states` has moved."""
    for engine in infos_of(model):
        eviction.reload(engine)


def full_grad(parameter: nn.Parameter) -> torch.Tensor | None:
    """Return a parameter's whole gradient, averaged over the ranks, or None if no rank has one."""
    shard_if_added(parameter)
    info = find_info(parameter)
    if info is None:
        raise UsageError("naught.full_grad takes a parameter of a sharded model. For any other, read parameter.grad.")
    info.engine.states.finalize(f"naught.full_grad({info.name})")
    return info.engine.weights.full_gradient(info)


@contextlib.contextmanager
def gathered(module: Models) -> Iterator[None]:
    """Make the module's parameters real, whole tensors to read and write. Writes reach the master weights.

    Where ranks write different values, the lowest rank that changed a tensor wins. An exception undoes the writes.
    """
    with contextlib.ExitStack() as stack:
        if any(True for each in listed(module, nn.Module, "The module") for _ in each.parameters()):
            for engine, infos in infos_of(module, local=True).items():  # a new parameter is whole already
                stack.enter_context(engine.weights.gathered(infos))
                engine.share_buffers()
        yield


@contextlib.contextmanager
def uneven(model: Models) -> Iterator[None]:
    """A rank that leaves the block early serves its shard until all have left.

    It is needed only before a rank waits for something other than naught or a collective of all the ranks: a file, a
    queue, a subgroup. In those two a waiting rank serves anyway.
    """
    engine = engine_of(model)
    yield
    engine.barrier("the end of naught.uneven()")


def save(
    folder: str | os.PathLike[str],
    model: Models,
    optimizer: Optimizers = None,
    extra: Any = None,
    background: bool = False,
    frozen: bool = True,
) -> Saving | None:
    """Write a checkpoint that loads under any layout. One that the folder has stays whole until the new one is.

    `extra` is tensors and plain data. With `background`, return after a copy to CPU memory, with an object whose
    `wait()` waits for the disk; so does the next `save`, `load`, `export` or `close`, and the end of the program.
    `frozen=False` leaves out the weights that were never trained, such as LoRA's base. The checkpoint then loads only
    into a model that has those already.
    """
    return saving.save(folder, model, optimizer, extra, background, frozen)


def load(folder: str | os.PathLike[str], model: Models, optimizer: Optimizers = None) -> Any:
    """Restore a checkpoint into a sharded or plain model, and return its `extra`. Gradients are dropped.

    Nothing changes unless all its files match their checksums, and it fits the model and the optimizer.
    """
    return loading.load(folder, model, optimizer)


def export(folder: str | os.PathLike[str], model: Models, precision: Precision | None = None) -> None:
    """Write safetensors that `from_pretrained` or `load_state_dict` reads; by default in the model's own dtypes.

    A Hugging Face model gets its config, and a peft model its adapter alone. Models of a list get numbered folders.
    """
    export_weights(folder, model, precision)


def close(model: Models) -> None:
    """Free all memory, files and threads that naught holds for the model. Its weights are gone afterwards."""
    for engine in infos_of(model, local=True):
        engine.close()
    finish_saving()


def data_rank(model: Models) -> int:
    """Which share of the data this rank reads. Local."""
    groups = engine_of(model).groups
    return groups.mesh.reader(groups.position)


def data_size(model: Models) -> int:
    """How many shares of the data there are. Local."""
    return engine_of(model).groups.mesh.readers


def report(model: Models) -> Report:
    """This rank's bytes, by kind and by tier, with its traffic and skipped steps. Local."""
    return report_on(infos_of(model, local=True))
