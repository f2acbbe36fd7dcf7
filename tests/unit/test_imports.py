"""Imports point one way."""

import ast
from pathlib import Path

import naught

ORDER = [
    *(
        "errors",
        "sizes",
        "textfile",
        "deepspeed_config",
        "deepspeed",
        "config",
        "console",
        "private",
        "layout",
        "mesh",
        "hardware",
        "trace",
    ),
    *("streams", "memory", "comm", "weights", "activations", "zero", "optim", "tensor", "engine", "pipeline"),
    *("checkpoint", "api", "planning", "integrations", "launcher", "train", "doctor", "cli", "__main__"),
]


def imported(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom) and node.module:
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


def test_each_package_imports_only_from_those_before_it():
    root, wrong = Path(naught.__file__).parent, []
    for path in root.rglob("*.py"):
        package = path.relative_to(root).parts[0].removesuffix(".py")
        for name in imported(path) if package != "__init__" else ():
            top, other, *_ = [*name.split("."), ""]
            if top == "naught" and other in ORDER and ORDER.index(other) > ORDER.index(package):
                wrong.append(f"{path.relative_to(root)} imports {name}")
    assert not wrong


def test_every_package_has_its_place():
    root = Path(naught.__file__).parent
    assert {path.relative_to(root).parts[0].removesuffix(".py") for path in root.rglob("*.py")} == {*ORDER, "__init__"}
