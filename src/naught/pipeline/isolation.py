"""Keeps the micro-batches of a round apart, though they run through the same modules in turns."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping, Set
from typing import Any

from torch import Tensor, nn
from torch.autograd.graph import Node

from naught import private
from naught.activations.store import version
from naught.errors import UsageError
from naught.patching import Patches
from naught.zero.guard import tensors_in

_ABSENT = object()
_Key = tuple[nn.Module, str]


def cannot_run_in_rounds(reason: str, fix: str) -> UsageError:
    return UsageError(f"This model cannot run in rounds: {reason}. {fix}, or leave round_size out.")


def parameter_uses(loss: Tensor, owner: object) -> dict[Node, list[tuple[Node, int]]]:
    """Return the edges into each leaf of a loss's graph. Raises if another `owner`'s loss shares a part of it."""
    uses: dict[Node, list[tuple[Node, int]]] = {}
    nodes = [] if loss.grad_fn is None else [loss.grad_fn]
    while nodes:
        node = nodes.pop()
        for index, (after, _) in enumerate(node.next_functions):
            if after is None:
                continue
            if private.leaf_of(after) is not None:
                uses.setdefault(after, []).append((node, index))
                continue
            metadata: Any = after.metadata
            if (first := metadata.get("naught.micro_batch")) is None:
                metadata["naught.micro_batch"] = owner
                nodes.append(after)
            elif first is not owner and not _is_cast_of_leaf(after):
                raise cannot_run_in_rounds(
                    f"the losses of two micro-batches depend on the same tensor (of a {after.name()}), as when a hook "
                    "or a block hands out an auxiliary loss through a list or a global variable",
                    "Return that tensor from the block, or keep it in an attribute of a module",
                )
    return uses


def _is_cast_of_leaf(node: Node) -> bool:
    """Autocast casts each weight once, for all who use it."""
    return node.name() == "ToCopyBackward0" and private.leaf_of(node.next_functions[0][0]) is not None


class Attributes:
    """Shows each micro-batch the attributes that it has set on modules, such as a block's auxiliary loss.

    One that it has not set yet has the value that the micro-batch before it set, as in plain accumulation.
    """

    def __init__(self, names: Mapping[nn.Module, str], parents: Set[nn.Module], count: int) -> None:
        """`names` has all of the model's modules, and `parents` those whose forward spans several units."""
        self._names, self._parents = names, parents
        self._watching = count > 1
        self._before: dict[_Key, Any] = {}
        self._written: list[dict[_Key, Any]] = [{} for _ in range(count)]
        self._turns = [0] * count
        self._index = 0  # of the micro-batch that runs
        self._earlier: Set[_Key] = set()  # what it has set in its earlier turns
        self._buffers: dict[_Key, tuple[Tensor, int]] | None = None  # the parents', once all have begun
        self._refusal: UsageError | None = None

    def resume(self, index: int) -> None:
        """Begin a turn of a micro-batch."""
        self._index, self._earlier = index, set(self._written[index])
        self._turns[index] += 1
        if self._buffers is None and self._watching and self._turns[index] > 1:
            self._buffers = self._parents_buffers()
        _assign(self._written[index])

    def _parents_buffers(self) -> dict[_Key, tuple[Tensor, int]]:
        return {
            (module, name): (buffer, version(buffer))
            for module in self._parents
            for name, buffer in module.named_buffers(recurse=False)
        }

    def _check_buffers(self) -> None:
        for key, (buffer, now) in self._parents_buffers().items():
            before, then = (buffer, now) if self._buffers is None else self._buffers.get(key, (None, 0))
            if before is not buffer or then != now:
                self._refuse_state(key)

    def _where(self, key: _Key) -> str:
        return ".".join(filter(None, (self._names[key[0]], key[1])))

    def _refuse_state(self, key: _Key) -> None:
        self._refusal = self._refusal or cannot_run_in_rounds(
            f"forward keeps a tensor in {self._where(key)}, which may be state for the next micro-batch, but that one "
            "has begun by then",
            "Return the tensor instead",
        )

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Note the writes in this block. A refusal comes at its end, so that it interrupts no library's clean-up."""
        set_attribute: Callable[..., None] = nn.Module.__setattr__

        def watched(module: nn.Module, name: str, value: Any) -> None:
            before = vars(module).get(name, _ABSENT)
            set_attribute(module, name, value)
            if module in self._names and private.backward_id() is None:
                self._note((module, name), before, vars(module).get(name, _ABSENT))

        with Patches() as patches:
            if self._watching:  # comparing all modules at every turn would be quadratic in the layers
                patches.replace(nn.Module, "__setattr__", watched)
            try:
                yield
            except BaseException:
                _assign(self._before)
                raise
        self._check_buffers()
        for values in self._written if self._refusal is None else [self._before]:
            _assign(values)
        if self._refusal is not None:
            raise self._refusal

    def _note(self, key: _Key, before: Any, after: Any) -> None:
        if after is before and key not in self._before:
            return
        own = self._written[self._index]
        if isinstance(after, bool) and key in self._earlier and own[key] is not after:
            self._refusal = self._refusal or cannot_run_in_rounds(
                f"loss_fn switches {self._where(key)} for a part of its call, which other micro-batches would see",
                "Run that part before forward_backward",
            )
        constants = [not tensor.requires_grad for tensor in tensors_in(after)]
        if key[0] in self._parents and key not in own and self._turns[self._index] > 1 and any(constants):
            self._refuse_state(key)
        self._before.setdefault(key, before)
        own[key] = after


def _assign(values: Mapping[_Key, Any]) -> None:
    for (module, name), value in values.items():
        if value is _ABSENT:
            vars(module).pop(name, None)
        else:
            vars(module)[name] = value
