"""Installs naught into fresh environments as users do, and trains with it from another folder.

    python tests/scripts/install_check.py [wheel] [git] [--torch torch==2.13.0]

`wheel` is built from the working tree, and `git` installs the last commit. It needs a package index and a few minutes,
so it is no part of the test suite.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
EXTRAS = {
    "transformers": "--model gpt2 --data pairs.csv",
    "tensorboard": "--tensorboard",
    "parquet": "--data a.parquet",
}


def run(*command, folder, status=0):
    environment = {name: value for name, value in os.environ.items() if not name.startswith("PYTHON")}
    done = subprocess.run(list(map(str, command)), cwd=folder, env=environment, capture_output=True, text=True)
    if done.returncode != status:
        sys.exit(f"{' '.join(done.args)} ended with status {done.returncode}:\n{done.stdout}{done.stderr}")
    return done.stdout + done.stderr


def install(route, torch, folder):
    run(sys.executable, "-m", "venv", "env", folder=folder)
    pip = folder / "env/bin/pip"
    run(pip, "install", "--no-compile", torch, folder=folder)
    if route == "wheel":
        run(pip, "wheel", "--no-deps", "--wheel-dir", "dist", ROOT, folder=folder)
    [source] = (folder / "dist").glob("*.whl") if route == "wheel" else [f"git+{ROOT.as_uri()}"]
    run(pip, "install", torch, source, folder=folder)


def check(route, folder):
    programs = folder / "env/bin"
    naught, work = programs / "naught", folder / "work"
    work.mkdir()
    place = run(programs / "python", "-c", "import naught; print(naught.__file__)", folder=work).strip()
    assert Path(place).is_relative_to(folder) and Path(place).with_name("py.typed").exists(), place

    (work / "pairs.csv").write_text("prompt,completion\n" + "".join(f"{i} twice is,{2 * i}\n" for i in range(100)))
    flags = "--data pairs.csv --ranks 2 --steps 20 --layers 2 --width 64 --device cpu --output run"
    run(naught, "train", *flags.split(), folder=work)
    first, *_, last = (json.loads(line)["loss"] for line in (work / "run/metrics.jsonl").read_text().splitlines())
    assert last < 0.7 * first, (first, last)
    assert (work / "run/model/model.safetensors").exists() and (work / "run/loss.svg").exists()

    (work / "a.parquet").write_bytes(b"PAR1")
    for extra, flags in EXTRAS.items():
        said = run(naught, "train", *flags.split(), folder=work, status=2)
        assert f"[{extra}]" in said and "pip install" in said and "Traceback" not in said, said

    seconds = []
    for _ in range(9):
        start = time.perf_counter()
        run(naught, "--help", folder=work)
        seconds.append(time.perf_counter() - start)
    print(f"ok  {route}: loss {first:.2f} to {last:.2f}; naught --help in {statistics.median(seconds):.2f} s")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("routes", nargs="*", metavar="wheel|git", default=["wheel", "git"])
    parser.add_argument("--torch", default="torch==2.13.0", help="the requirement to install first")
    arguments = parser.parse_args()
    for route in arguments.routes:
        if route not in ("wheel", "git"):
            parser.error(f"{route} is neither wheel nor git")
        with tempfile.TemporaryDirectory(prefix="naught-install-") as scratch:
            install(route, arguments.torch, Path(scratch).resolve())
            check(route, Path(scratch).resolve())
