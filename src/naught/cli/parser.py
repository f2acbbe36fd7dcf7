"""An argument parser whose every error is one line, with a suggestion where there is one."""

from __future__ import annotations

import argparse
from collections.abc import Callable, Iterable
from typing import Any, NoReturn

from naught import errors
from naught.errors import ConfigError


def suggestion(word: str, known: Iterable[str]) -> str:
    """Suggest the nearest flag or choice. A prefix matches, since people abbreviate flags."""
    word, known = word.lower().replace("_", "-"), list(known)
    begun = [each for each in known if each.startswith(word)]
    return errors.suggestion(begun[0] if begun else word, known, cutoff=0.7)


class Parser(argparse.ArgumentParser):
    """`split` divides the words into the parser's own and those of a program to run, which become `program`."""

    def __init__(self, split: Callable[[list[str]], tuple[list[str], list[str]]] | None = None, **settings: Any):
        self._split = split
        # An abbreviation would stop working when a later release adds a flag.
        super().__init__(allow_abbrev=False, **settings)

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        if self._split is not None:
            args, program = self._split(list(args))
            self.set_defaults(program=program)
        parsed, unknown = super().parse_known_args(args, namespace)
        if unknown and unknown[0].startswith("-"):
            name = unknown[0].split("=")[0]
            flags = [each for action in self._actions for each in action.option_strings]
            self.error(f"There is no option {name}.{suggestion('--' + name.lstrip('-'), flags)}")
        if unknown:
            self.error(f"{unknown[0]!r} belongs to no option.")
        return parsed, unknown

    def _check_value(self, action: argparse.Action, value: Any) -> None:
        if action.choices is not None and value not in action.choices:
            choices = [str(choice) for choice in action.choices]
            message = f"{value} is not one of {', '.join(choices)}.{suggestion(str(value), choices)}"
            raise argparse.ArgumentError(action, message)

    def error(self, message: str) -> NoReturn:
        message = message.removeprefix("argument ")
        raise ConfigError(f"{message}{'' if message.endswith(('.', '?')) else '.'} See {self.prog} --help.")
