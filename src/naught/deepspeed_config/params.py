"""The `params` of an optimizer or a scheduler, which each type checks against its own list."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from naught.deepspeed_config.keys import members
from naught.deepspeed_config.values import AUTO, Kind, checked, plain
from naught.errors import ConfigError, suggestion


def typed(section: str, name: str, known: Iterable[str]) -> str:
    """Return the type that `name` spells."""
    known = list(known)
    for each in known:
        if each.lower() == name.lower():
            return each
    listed = ", ".join(known)
    raise ConfigError(f"{section}.type {name!r} is not one that naught has.{suggestion(name, known)} Types: {listed}.")


def checked_params(section: str, name: str, given: Any, kinds: Mapping[str, Kind]) -> dict[str, Any]:
    spellings, params = {key.lower(): key for key in kinds}, {}
    for key, value in members(f"{section}.params", given):
        if key not in spellings:
            advice = suggestion(key, kinds) or f" Remove it. It takes {', '.join(kinds)}."
            raise ConfigError(f"{section}.params.{key} is not a parameter of {name}.{advice}")
        params[spellings[key]] = checked(f"{section}.params.{key}", kinds[spellings[key]], value)
    return params


def kinds_of(torch_class: type) -> dict[str, Kind]:
    """Return the parameters of one of torch's own classes after the first, which is what it works on."""
    return dict.fromkeys(list(inspect.signature(torch_class).parameters)[1:], plain)


def check_resolved(section: str, params: Mapping[str, Any]) -> None:
    if unresolved := [f"{section}.params.{key}" for key, value in params.items() if value == AUTO]:
        raise ConfigError(
            f'The DeepSpeed config leaves {", ".join(unresolved)} "auto", and nothing here has a value for it. '
            "Write the value in."
        )


def constructed(section: str, make: Callable[..., Any], subject: Any, params: Mapping[str, Any]) -> Any:
    try:
        return make(subject, **params)
    except (TypeError, ValueError) as error:
        raise ConfigError(f"The DeepSpeed config's {section} cannot be built: {error}.") from error
