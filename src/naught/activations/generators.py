"""The random generators that torch's own checkpointing does not know: Python's, numpy's, and those that modules own."""

from __future__ import annotations

import random
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import nn

from naught import private

Generator = Any  # one of `KINDS` or of `GLOBAL`
KINDS = (torch.Generator, random.Random, np.random.Generator, np.random.RandomState)
GLOBAL = (random, np.random)


def is_generator(value: object) -> bool:
    return issubclass(type(value), KINDS) and not isinstance(value, random.SystemRandom)  # which has no state


def owned_by(modules: Iterable[nn.Module]) -> list[Generator]:
    """The generators among the modules' attributes, each once."""
    values = (value for module in modules for value in private.own_attributes(module).values())
    return list({id(each): each for each in values if is_generator(each)}.values())


def state_of(generator: Generator) -> Any:
    """A generator's state as plain data, which can be compared and sent as JSON. The host does not wait for a GPU."""
    if isinstance(generator, torch.Generator):
        return generator.get_state().numpy().tobytes().hex()
    if isinstance(generator, np.random.Generator):
        return _plain(generator.bit_generator.state)
    return generator.getstate() if hasattr(generator, "getstate") else _plain(generator.get_state(legacy=False))


def set_state(generator: Generator, state: Any) -> None:
    if isinstance(generator, torch.Generator):
        generator.set_state(torch.frombuffer(bytearray.fromhex(state), dtype=torch.uint8))
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif hasattr(generator, "setstate"):
        generator.setstate((state[0], tuple(state[1]), state[2]))
    else:
        generator.set_state(state)


def seed(generator: Generator, value: int) -> None:
    if isinstance(generator, torch.Generator):
        generator.manual_seed(value % 2**63)
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = type(generator.bit_generator)(value % 2**63).state
    else:
        generator.seed(value % 2**32)


def _plain(state: Any) -> Any:
    if isinstance(state, dict):
        return {key: _plain(value) for key, value in state.items()}
    return state.tolist() if isinstance(state, np.ndarray) else state
