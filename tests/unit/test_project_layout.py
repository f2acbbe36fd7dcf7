"""The package, the tests and the benchmarks stand apart. What the last two share is in tools/."""

import ast
import collections
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def importable(folder):
    """The top-level names of a folder's modules, whichever folder in it is on the path."""
    names = {folder}
    for path in (ROOT / folder).rglob("*.py"):
        packages = [parent for parent in path.parents if (parent / "__init__.py").exists()]
        names.add(packages[-1].name if packages else path.stem)
    return names


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            yield node.module.partition(".")[0]


@pytest.mark.parametrize(
    ("folder", "others"),
    [
        ("tests", ["benchmarks"]),
        ("benchmarks", ["tests"]),
        ("tools", ["tests", "benchmarks"]),
        ("src", ["tests", "benchmarks", "tools"]),
    ],
)
def test_a_folder_imports_nothing_from_the_others(folder, others):
    forbidden = set().union(*map(importable, others)) - importable(folder)
    found = {(str(path), name) for path in (ROOT / folder).rglob("*.py") for name in imports(path)}
    assert found and not {(path, name) for path, name in found if name in forbidden}


def test_each_test_file_has_a_name_of_its_own_and_lies_in_one_of_four_folders():
    files = list((ROOT / "tests").rglob("test_*.py"))
    assert {path.parent.name for path in files} == {"unit", "distributed", "integrations", "end_to_end"}
    # The ranks import a test's functions by the name of its module.
    assert not [name for name, count in collections.Counter(path.name for path in files).items() if count > 1]
