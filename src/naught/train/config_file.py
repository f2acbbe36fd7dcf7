"""The YAML file of --config: its values as the words of flags, and the file that repeats a run."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import yaml

from naught import textfile
from naught.errors import ConfigError

_LONGEST = 1_000_000
_NULL = "tag:yaml.org,2002:null"


class ConfigEntry(NamedTuple):
    """A key's value. Scalars keep their spelling, since YAML would read `2e-5` as text and `no` as false."""

    place: str
    key: str
    node: yaml.Node

    @property
    def value(self) -> str | list[str] | dict[str, str] | None:
        node = self.node
        if isinstance(node, yaml.SequenceNode):
            return [_word(each) for each in node.value]
        if isinstance(node, yaml.MappingNode):
            return {_word(name): _word(each, listed=True) for name, each in node.value}
        return None if node.tag == _NULL else node.value


def read(path: str) -> Iterator[ConfigEntry]:
    try:
        root = yaml.compose(textfile.read_text(path, _LONGEST), yaml.SafeLoader)
    except (yaml.YAMLError, RecursionError) as error:
        line = f", line {mark.line + 1}" if (mark := getattr(error, "problem_mark", None)) else ""
        problem = getattr(error, "problem", None) or str(error).partition("\n")[0]
        raise ConfigError(f"{path}{line} is not YAML: {problem}. Indent with spaces, and quote odd text.") from None
    if not isinstance(root, yaml.MappingNode):
        raise ConfigError(f"{path} holds no settings. Write a flag on each line, as in `batch_size: 8`.")
    for key, node in root.value:
        name = key.value if isinstance(key, yaml.ScalarNode) else "?"
        yield ConfigEntry(f"{path}, line {key.start_mark.line + 1}", name, node)


def _word(node: yaml.Node, listed: bool = False) -> str:
    if listed and isinstance(node, yaml.SequenceNode):
        return f"[{', '.join(_word(each) for each in node.value)}]"
    if not isinstance(node, yaml.ScalarNode):
        raise ConfigError("the value is nested more deeply than any flag's. Give a word or a list of words.")
    return node.value


def text_of(flags: Mapping[str, Any]) -> str:
    """Return the file that gives these flags."""
    values = {name: json.dumps(value) if isinstance(value, Mapping) else value for name, value in flags.items()}
    values = {name: "none" if value is None else value for name, value in values.items()}
    return "# To repeat the run: naught train --config THIS_FILE\n" + yaml.safe_dump(
        json.loads(json.dumps(values)), sort_keys=False, allow_unicode=True
    )
