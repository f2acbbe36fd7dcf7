"""The manual names only what exists, and leaves out nothing public. `make docs` runs these first."""

import ast
import dataclasses
import re
from pathlib import Path

import pytest

import naught

ROOT = Path(__file__).parents[2]
DOCS, PACKAGE = ROOT / "docs", ROOT / "src/naught"
PAGES = sorted(DOCS.glob("*.md"))
every_page = pytest.mark.parametrize("page", [ROOT / "README.md", *PAGES], ids=lambda page: page.name)


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def anchors(page):
    headings = re.findall(r"^#+ (.+)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading).lower().replace(" ", "-") for heading in headings}


def links(page):
    targets = re.findall(r"\]\(([^)\s]+)\)", prose(page))
    return [target.partition("#")[::2] for target in targets if "://" not in target]


def definitions(path):
    """The file's classes and functions, and its classes' methods as `Class.method`."""
    found = set()
    for node in ast.parse(path.read_text()).body:
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            found.add(node.name)
        if isinstance(node, ast.ClassDef):
            found |= {f"{node.name}.{each.name}" for each in node.body if isinstance(each, ast.FunctionDef)}
    return found


def test_the_readme_links_to_files_and_headings_that_exist():
    found = links(ROOT / "README.md")
    assert found and [file for file, _ in found if not (ROOT / file).exists()] == []
    assert [(file, anchor) for file, anchor in found if anchor and anchor not in anchors(ROOT / file)] == []


def test_no_page_links_out_of_the_site():
    """The site's own check passes over such links, and they are dead once it is built."""
    assert [(page.name, file) for page in PAGES for file, _ in links(page) if file.startswith(("..", "/"))] == []


def test_the_site_and_the_readme_list_every_page():
    names = {page.name for page in PAGES}
    assert set(re.findall(r'"([\w-]+\.md)"', (ROOT / "zensical.toml").read_text())) == names
    assert names - {Path(file).name for file, _ in links(ROOT / "README.md")} == set()


@every_page
def test_the_paths_and_make_targets_that_a_page_names_exist(page):
    text = page.read_text()
    paths = re.findall(r"(?<![\w/.-])(?:benchmarks|examples|src|tests|tools)/[\w./-]*[\w/]", text)
    assert [path for path in paths if not (ROOT / path).exists()] == []
    targets = re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.MULTILINE)
    assert [each for each in re.findall(r"(?:`|```sh\n|#.*\n)make ([a-z-]+)", text) if each not in targets] == []


def test_the_files_and_functions_on_the_architecture_page_exist():
    named = re.findall(r"`([\w/]+\.py)(?:::([\w.]+))?`", prose(DOCS / "architecture.md"))
    assert sum(bool(name) for _, name in named) > 30
    assert [file for file, _ in named if not (PACKAGE / file).exists() and not (ROOT / file).exists()] == []
    assert [f"{file}::{name}" for file, name in named if name and name not in definitions(PACKAGE / file)] == []


def test_the_architecture_page_lists_every_package():
    packages = {path.relative_to(PACKAGE).parts[0].removesuffix(".py") for path in PACKAGE.rglob("*.py")}
    text = prose(DOCS / "architecture.md")
    assert {name for name in packages if f"`{name}`" not in text} == {"__init__", "__main__"}


def test_every_public_name_is_in_the_api_reference():
    documented = re.findall(r"^::: naught\.(\w+)$", (DOCS / "api.md").read_text(), re.MULTILINE)
    assert sorted(documented) == sorted(naught.__all__)


def test_every_config_field_is_in_the_table_of_fields():
    first_cells = "".join(re.findall(r"^\|([^|]+)\|", prose(DOCS / "configuration.md"), re.MULTILINE))
    assert [field.name for field in dataclasses.fields(naught.Config) if f"`{field.name}`" not in first_cells] == []
