"""What `naught run` was asked to do. Imports no torch, so that a bad command is refused at once."""

from __future__ import annotations

import dataclasses
import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from naught.config import Config, configured, fields_of_flags
from naught.errors import ConfigError
from naught.run import launch_file


@dataclass(frozen=True, kw_only=True)
class Request:
    program: list[str]  # as it would follow `python`
    flags: dict[str, Any]  # the fields of `Config` that were given, as plain data
    variables: dict[str, str]  # for the program's environment
    ranks: int | None = None
    hosts: int = 1
    max_restarts: int = 0

    @staticmethod
    def of(given: Mapping[str, Any]) -> Request:
        _check_program(given["program"])
        for name, least in ("ranks", 1), ("max_restarts", 0):
            if given.get(name, least) < least:
                raise ConfigError(f"--{name.replace('_', '-')} must be {least} or more, not {given[name]}.")
        file = launch_file.read(given["config_file"]) if "config_file" in given else launch_file.LaunchFile({})
        flags = {field.name: given[field.name] for field in dataclasses.fields(Config) if field.name in given}
        request = Request(
            program=list(given["program"]),
            flags={"device": "cpu"} | flags if file.cpu else flags,
            variables=file.variables,
            ranks=given.get("ranks", file.ranks),
            hosts=file.hosts,
            max_restarts=given.get("max_restarts", 0),
        )
        # Which precision the program asks for is not known yet, and fp16 goes with every other flag.
        configured(None, {"precision": "fp16"} | fields_of_flags(flags))
        return request

    def dumps(self) -> str:
        return json.dumps(dataclasses.asdict(self))

    @staticmethod
    def loads(text: str) -> Request:
        return Request(**json.loads(text))


def _check_program(words: Sequence[str]) -> None:
    if not words or list(words) == ["-m"]:
        raise ConfigError("naught run needs a program: a script, or -m and a module. See naught run --help.")
    if words[0] != "-m" and not os.path.exists(words[0]):
        module = "" if words[0].endswith(".py") else f" For a module, write -m {words[0]}."
        raise ConfigError(f"There is no script {words[0]}.{module}")
