"""Hooks a model for `sequence_parallel` and `sequence_tile`: its embeddings, its blocks and the modules around."""

from __future__ import annotations

import contextlib
import functools
import threading
import warnings
from collections.abc import Callable, MutableMapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from naught import private
from naught.errors import ConfigError, NaughtWarning
from naught.patching import Patches
from naught.sequence import attention, huggingface
from naught.sequence.attention import SplitCall
from naught.sequence.blocks import SplitBlock, as_split, find_blocks
from naught.sequence.group import SequenceGroup
from naught.sequence.parts import Parts
from naught.sequence.tensor import SplitTensor
from naught.sequence.tiles import TiledLayer, may_tile
from naught.sequence.tokens import TokenMap, shares
from naught.tensor.inputs import digest, plain_tensors, with_true_gradients
from naught.tensor.randomness import Randomness
from naught.zero.forward import ForwardHooks
from naught.zero.states import ModelStates


def check_blocks(roots: Sequence[tuple[str, nn.Module]], option: str) -> None:
    if not any(True for name, root in roots for _ in find_blocks(name, root)):
        raise ConfigError(
            f"{option} divides the tokens of a model's blocks, but {type(roots[0][1]).__name__} has none. Keep its "
            f"blocks in an nn.ModuleList or nn.Sequential, or leave {option} out."
        )


@dataclass(eq=False)
class _Pass:
    """One call of the outermost hooked module."""

    module: nn.Module
    splits: bool = False
    stack: contextlib.ExitStack = field(default_factory=contextlib.ExitStack)
    maps: dict[tuple[int, int], TokenMap] = field(default_factory=dict)
    latest: tuple[SplitCall, TokenMap] | None = None  # of the last block, until the module around it returns


class SequenceParallel:
    def __init__(self, roots: Sequence[tuple[str, nn.Module]], forward: ForwardHooks, states: ModelStates) -> None:
        self.group, self._tile = SequenceGroup(states.comms), states.policy.config.tile_tokens or 0
        self._thread = threading.local()  # rounds run each micro-batch on a thread
        self._patches = patches = Patches()
        if self.group.size > 1:
            states.add_exchanges([self.group])
        patches.enter_context(attention.enabled())
        patches.enter_context(huggingface.hooked_interfaces())
        blocks = {module: name for prefix, root in roots for name, module in find_blocks(prefix, root)}
        inside = {each for block in blocks for each in block.modules()}
        outside = [each for each in dict.fromkeys(m for _, root in roots for m in root.modules()) if each not in inside]
        for module, name in blocks.items():
            for layer in filter(may_tile, module.children()):
                scope = functools.partial(self._using, forward, module)
                patches.replace(layer, "forward", TiledLayer(layer, self._tile, scope).wrapped())
            patches.replace(module, "forward", self._block_forward(SplitBlock(name, module)))
        for module in _embeddings(outside) if self.group.size > 1 else ():
            patches.replace(module, "forward", self._embedding_forward(module.forward))
        for module in [*blocks, *(each for each in outside if not inside.isdisjoint(each.modules()))]:
            patches.add_hooks(
                nn.Module.register_forward_pre_hook(module, self._enter, with_kwargs=True),
                nn.Module.register_forward_hook(module, self._leave, always_call=True),
            )

    @staticmethod
    def _using(forward: ForwardHooks, block: nn.Module) -> contextlib.AbstractContextManager[None]:
        return forward.using(forward.needs.get(block, []))

    @property
    def _pass(self) -> _Pass | None:
        return getattr(self._thread, "current", None)

    @torch.compiler.disable
    def _enter(self, module: nn.Module, args: Any, kwargs: Any) -> Any:
        if self._pass is not None and self._pass.module is module:  # a KeyboardInterrupt left it open
            self._end_pass()
        if self._pass is not None:
            return None
        current = self._thread.current = _Pass(module)
        inputs = plain_tensors((args, kwargs))
        together = self.group.size == 1 or private.backward_id() is not None or self._agree(module, inputs)
        current.splits = together and not huggingface.needs_whole(module, args, kwargs)
        current.stack.enter_context(huggingface.tiled_masks())
        return with_true_gradients((args, kwargs), self.group.mean) if self.group.size > 1 else None

    def _agree(self, module: nn.Module, inputs: Sequence[Tensor]) -> bool:
        """Take the first rank's random state, if all have the same inputs. Without gradients a rank may be alone."""
        seen = digest(inputs).hex()[:8]
        learns, randomness = torch.is_grad_enabled(), Randomness(self.group.device, self.group.rank)
        what = f"a call of {type(module).__name__} with{'out' * (not learns)} gradients, on inputs with checksum {seen}"
        state = self.group.agree(what, mine := randomness.state(), optional=not learns)
        if state not in (None, mine):
            randomness.adopt(state)
        return state is not None

    @torch.compiler.disable
    def _leave(self, module: nn.Module, args: Any, output: Any) -> None:
        if (current := self._pass) is None:
            return
        if current.latest is not None and isinstance(output, MutableMapping | dict) and self.group.size > 1:
            (call, tokens), current.latest = current.latest, None
            for key, value in list(output.items()):
                if huggingface.is_cache(value):
                    output[key] = huggingface.NoCache()
                elif key in getattr(module, "can_record_outputs", ()) and isinstance(value, tuple):
                    # Hooks inside the blocks have collected these, such as the routers' logits.
                    output[key] = tuple(as_split(call, tokens, each) for each in value)
        if current.module is module:
            self._end_pass()

    def _end_pass(self) -> None:
        self._thread.current.stack.close()
        self._thread.current = None

    def _tokens(self, batch: int, length: int) -> TokenMap | None:
        """How the sequences are divided, if they are. A part of one token would broadcast against a whole."""
        size, current = self.group.size, self._pass
        if current is None or not current.splits or not batch or length < 2 * size:
            return None
        if size == 1 and batch * length <= self._tile:
            return None
        if (batch, length) not in current.maps:
            current.maps[batch, length] = TokenMap.of_sequences(batch, shares(length, size), self.group.rank)
        return current.maps[batch, length]

    def _block_forward(self, block: SplitBlock) -> Callable[..., Any]:
        @functools.wraps(block.forward)
        def forward(*args: Any, **kwargs: Any) -> Any:
            if (begun := self._begin(block, args, kwargs)) is None:
                return _unsplit(block, args, kwargs)
            call, tokens, hidden, args, kwargs = begun
            return block.wrap(call, tokens, hidden, block.run(call, args, kwargs))

        return forward

    @torch.compiler.disable
    def _begin(self, block: SplitBlock, args: Any, kwargs: Any) -> tuple[SplitCall, TokenMap, Tensor, Any, Any] | None:
        hidden = next((each for each in (*args, *kwargs.values()) if isinstance(each, Tensor)), None)
        if hidden is None or hidden.dim() < 3 or hidden.is_nested or not hidden.is_floating_point():
            warnings.warn(
                f"Every rank runs all tokens through a {type(block.module).__name__}, because its first tensor is not "
                "of shape (batch, length, features).",
                NaughtWarning,
                stacklevel=1,
            )
            return None
        batch, length = hidden.shape[:2]
        if (tokens := self._tokens(batch, length)) is None:
            return None
        call = SplitCall(self.group, block.name, batch, shares(length, self.group.size))
        self._thread.current.latest = call, tokens
        part, args, kwargs = block.cut(call, tokens, hidden, args, kwargs)
        return call, tokens, part, args, kwargs

    def _embedding_forward(self, original: Callable[..., Tensor]) -> Callable[..., Tensor]:
        @functools.wraps(original)
        @torch.compiler.disable
        def forward(*args: Any, **kwargs: Any) -> Tensor:
            single = len(args) == 1 and not kwargs and type(ids := args[0]) is Tensor and ids.dim() == 2
            if not single or (tokens := self._tokens(*ids.shape)) is None:
                return original(*args, **kwargs)
            rows = original(tokens.rows_of(ids).view(len(ids), -1)).flatten(0, 1)
            return SplitTensor.of(Parts(self.group, tokens, rows))

        return forward

    def close(self) -> None:
        self._patches.close()


def _unsplit(block: SplitBlock, args: Any, kwargs: Any) -> Any:
    if any(isinstance(each, SplitTensor) for each in (*args, *kwargs.values())):
        args, kwargs = private.tree_map(lambda v: v.whole() if isinstance(v, SplitTensor) else v, (args, kwargs))
    return block.forward(*args, **kwargs)


def _embeddings(modules: Sequence[nn.Module]) -> list[nn.Module]:
    """Those that look each token up by itself: torch's own, and a transformers model's, which may scale them."""
    of_tokens = set()
    for module in (each for each in modules if hasattr(each, "get_input_embeddings")):
        with contextlib.suppress(NotImplementedError):
            of_tokens.add(module.get_input_embeddings())  # type: ignore[operator]
    tables = [each for each in modules if isinstance(each, nn.Embedding)]
    plain = [each for each in tables if each.max_norm is None and not each.scale_grad_by_freq]
    return [each for each in plain if type(each).forward is nn.Embedding.forward or each in of_tokens]
