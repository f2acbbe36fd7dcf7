"""Imports point one way, and a class name means one thing."""

import ast
import graphlib
from collections import defaultdict
from pathlib import Path

import pytest

import naught

ORDER = [
    *("errors", "sizes", "textfile", "deepspeed_config", "deepspeed", "config", "console"),
    *("patching", "private", "foreach", "layout", "mesh", "hardware", "trace"),
    *("streams", "memory", "comm", "quantized", "weights", "activations", "zero", "proxy", "optim", "tensor"),
    *("sequence", "experts", "engine", "pipeline"),
    *("checkpoint", "api", "planning", "integrations", "launcher", "run", "train", "doctor", "cli", "__main__"),
]
ROOT = Path(naught.__file__).parent
MIRRORED = {"Accelerator"}  # public names that stand in for those of two other libraries


def modules_under(root):
    """The syntax tree of each module, by its dotted name."""
    names = {path: ".".join(path.relative_to(root.parent).with_suffix("").parts) for path in root.rglob("*.py")}
    return {name.removesuffix(".__init__"): ast.parse(path.read_text()) for path, name in names.items()}


def imported(node):
    """The dotted names that are imported at run time, inside functions too."""
    if isinstance(node, ast.ImportFrom):
        assert not node.level, "imports are absolute"
        yield from (f"{node.module}.{alias.name}" for alias in node.names)
    elif isinstance(node, ast.Import):
        yield from (alias.name for alias in node.names)
    only_types = isinstance(node, ast.If) and ast.unparse(node.test).endswith("TYPE_CHECKING")
    for child in node.orelse if only_types else ast.iter_child_nodes(node):
        yield from imported(child)


def import_graph(modules):
    """The modules that each one imports. `from a import b` imports `a.b` if that is a module, and otherwise `a`."""
    return {
        name: {each if each in modules else each.rpartition(".")[0] for each in imported(tree)} & modules.keys()
        for name, tree in modules.items()
    }


def check_no_cycle(modules):
    graphlib.TopologicalSorter(import_graph(modules)).prepare()


MODULES = modules_under(ROOT)


def test_each_package_imports_only_from_those_before_it():
    def place(module):
        return ORDER.index(module.split(".")[1]) if "." in module else -1

    graph = import_graph(MODULES) | {"naught": ()}  # the top-level package exports from the others
    assert not [(name, other) for name in graph for other in graph[name] if place(other) > place(name)]


def test_every_package_has_its_place():
    assert {name.split(".")[1] for name in MODULES if "." in name} == set(ORDER)


def test_no_modules_import_each_other():
    check_no_cycle(MODULES)


def test_an_import_inside_a_function_closes_a_cycle_and_one_for_types_does_not():
    def with_b(source):
        return {"p.a": ast.parse("from p.b import B"), "p.b": ast.parse(source)}

    check_no_cycle(with_b("if TYPE_CHECKING: from p.a import A"))
    with pytest.raises(graphlib.CycleError):
        check_no_cycle(with_b("def f(): from p import a"))


def test_no_class_name_is_defined_twice():
    places = defaultdict(list)
    for name, tree in MODULES.items():
        for node in ast.walk(tree):
            if isinstance(node, ast.ClassDef):
                places[node.name].append(name)
    assert {name: found for name, found in places.items() if len(found) > 1 and name not in MIRRORED} == {}
