"""The site builds as under `make docs`, and the tutorial's program does what the tutorial says."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.fixture
def project(tmp_path):
    for folder in "docs", "examples", "src":
        shutil.copytree(ROOT / folder, tmp_path / folder, ignore=shutil.ignore_patterns("__pycache__"))
    shutil.copy(ROOT / "zensical.toml", tmp_path)
    return tmp_path


def python(*arguments, folder):
    done = subprocess.run([sys.executable, *arguments], cwd=folder, capture_output=True, text=True, timeout=300)
    return done.returncode, done.stdout + done.stderr


def build(project):
    return python("-m", "zensical", "build", "--strict", folder=project)


def test_the_site_builds_with_the_docstrings_and_the_examples(project):
    status, output = build(project)
    assert status == 0, output
    assert 'id="naught.Config.from_deepspeed"' in (project / "build/site/api.html").read_text()
    assert "NaughtStrategy" in (project / "build/site/examples.html").read_text()


def test_a_broken_link_fails_the_build(project):
    with (project / "docs/index.md").open("a") as page:
        page.write("\n[a page](no-such-page.md) and [a heading](memory.md#no-such-heading)\n")
    status, output = build(project)
    assert status != 0 and "page does not exist" in output and "anchor does not exist" in output


def test_the_tutorial_resumes_and_exports(tmp_path):
    logged = []
    for steps in "20", "40":
        status, output = python(ROOT / "examples/resume.py", "run", steps, folder=tmp_path)
        assert status == 0, output
        logged += re.findall(r"step +(\d+) +loss ([\d.]+)", output)
    (first, before), (second, after) = logged
    assert (first, second) == ("20", "40") and float(after) < float(before)
    assert (tmp_path / "run/model/model.safetensors").exists()
