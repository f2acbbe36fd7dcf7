"""Records what a release promises into tests/data, with that release's own code. Run it once for each release:

git archive COMMIT | tar -x -C FOLDER
python tests/scripts/record_release.py FOLDER tests/data/release-VERSION
"""

import argparse
import dataclasses
import inspect
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import types
from pathlib import Path

import torch
import torch.distributed as dist

sys.path.insert(0, str(Path(__file__).parents[1] / "cases"))
import release_cases as cases
import trainer_cases

DOCUMENTED_MODULES = "naught.pipeline.schedule", "naught.pipeline.simulator", "naught.pipeline.drawing"


def members(value):
    """The public names that naught defines in a module, a namespace or a class."""
    if isinstance(value, type):
        ours = [each for each in value.__mro__ if cases.is_ours(each)]
        names = [name for each in ours for name in vars(each)]
        if dataclasses.is_dataclass(value):
            names += [name for each in ours for name in inspect.get_annotations(each)]
    elif isinstance(value, types.SimpleNamespace) or hasattr(value, "__all__"):
        names = getattr(value, "__all__", vars(value))
    elif isinstance(value, types.ModuleType):
        names = [name for name, each in vars(value).items() if getattr(each, "__module__", None) == value.__name__]
    else:
        names = []
    return [name for name in dict.fromkeys(names) if not name.startswith("_")]


def interface(source):
    """Every `__all__` with the members of its classes, and of other modules and of results what the docs mention."""
    pages = [source / "README.md", *source.glob("docs/*.md"), *source.glob("examples/*.py")]
    code = re.findall(r"```.*?```|`[^`]+`", "\n".join(page.read_text() for page in pages), re.DOTALL)
    documented, found = set(re.findall(r"\w+", " ".join(code))), {}

    def visit(path, only=None):
        value = cases.resolve(path)
        found[path] = None if path.endswith("()") else cases.parameters_of(value)
        if path.count(".", path.index(":")) < 3 and (cases.is_ours(value) or isinstance(value, types.SimpleNamespace)):
            for name in members(value):
                if only is None or name in only:
                    visit(f"{path}{'' if path.endswith(':') else '.'}{name}", only)
        if re.fullmatch(r"naught:\w+", path) and isinstance(value, types.FunctionType) and returns_ours(value):
            visit(f"{path}()", documented)

    for file in sorted(source.glob("src/naught/**/__init__.py")):
        if re.search(r"^__all__", file.read_text(), re.MULTILINE):
            visit(".".join(file.parent.relative_to(source / "src").parts) + ":")
    for module in DOCUMENTED_MODULES:
        visit(f"{module}:", documented)
    return found


def returns_ours(function):
    try:
        return cases.result_class(function) is not None
    except (NameError, TypeError):
        return False


def trainer_rank(rank):
    dist.init_process_group("gloo", f"file://{Path('store').absolute()}", rank=rank, world_size=2)
    losses = trainer_cases.alone(cases.trainer_losses, "trainer")
    if rank == 0:
        Path("trainer-losses.json").write_text(json.dumps(losses) + "\n")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("source", type=Path, help="a copy of the release's tree")
    parser.add_argument("folder", type=Path, help="the new folder to record into")
    source, folder = (path.absolute() for path in vars(parser.parse_args()).values())
    sys.path.insert(0, str(source / "src"))
    os.environ.update(PYTHONPATH=str(source / "src"), GLOO_SOCKET_IFNAME="lo")
    folder.mkdir()
    choices = cases.resolve("naught.config:CHOICES")
    for name, record in {"names": interface(source), "flags": cases.command_flags(), "choices": choices}.items():
        lines = ",\n".join(f"{json.dumps(key)}: {json.dumps(value)}" for key, value in record.items())
        (folder / f"{name}.json").write_text(f"{{\n{lines}\n}}\n")
    with tempfile.TemporaryDirectory() as work:
        os.chdir(work)
        Path("text.txt").write_text(cases.TEXT)
        subprocess.run([sys.executable, "-m", "naught", "train", *cases.TRAIN_FLAGS], check=True)
        # What is left is a run that died just before its second checkpoint. Its metrics hold the next losses.
        for later in "run/model", "run/checkpoints/step-000006":
            shutil.rmtree(later)
        Path("run/loss.svg").unlink(missing_ok=True)
        # The one edit: the data's folder is temporary, and a run resumes without it.
        Path("run/run.json").write_text(Path("run/run.json").read_text().replace(os.getcwd(), "/missing"))
        shutil.copytree("run", folder / "run")
        torch.multiprocessing.spawn(trainer_rank, nprocs=2)
        shutil.copytree("trainer/checkpoint-3", folder / "trainer/checkpoint-3")
        shutil.copy("trainer-losses.json", folder)


if __name__ == "__main__":
    main()
