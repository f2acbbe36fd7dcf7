"""Checks the CUDA path on one GPU in under 8 minutes, with no network, and writes every result to one JSON file.

    python tests/scripts/gpu_check.py [--virtual] [--only PATTERN] [--json FILE]

It compares every feature with a plain process (gpu_cases.py), runs `naught train`, times Llamas under naught and FSDP2
with and without offload beside the planner's predictions (benchmarks/gpu_llama.py), and calibrates the planner. Each
check has a process and a time limit of its own, so the rest run after a failure, a crash, a hang or a lack of memory.
"""

import argparse
import contextlib
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
SECONDS = 450  # for all checks together
MACHINE = """
import json, os, sys, torch, transformers
gpu = torch.cuda.get_device_properties(0)
versions = {"python": sys.version.split()[0], "torch": torch.__version__, "transformers": transformers.__version__}
versions |= {"cuda": torch.version.cuda, "nccl": torch.cuda.nccl.version()}
print(json.dumps({"gpu": gpu.name, "memory": gpu.total_memory, "cores": os.cpu_count(), **versions}))
"""
# A group of one rank skips its collectives unless it is told to make them, as ranks of a larger group do.
NAUGHT, NAUGHT_OVER_NCCL, FSDP2 = ["naught"], ["naught", "transport=collective"], ["fsdp2"]
LOSS_TOLERANCE, LOSSES_COMPARED = 0.01, 3  # later, bf16's rounding lets two runs drift apart


class Checks:
    """Runs Python commands until a deadline, and rewrites the JSON file after each."""

    def __init__(self, file, seconds, environment, pattern="", patience=1):
        self.file, self.environment, self.pattern, self.patience = file, environment, pattern, patience
        self.start, self.seconds, self.results = time.monotonic(), seconds, {}

    def python(self, arguments, limit):
        """Return the status, the end of the output, and the last JSON object in it."""
        start = time.monotonic()
        if (limit := min(limit * self.patience, self.start + self.seconds - start)) <= 0:
            return {"status": "not run"}
        with tempfile.TemporaryDirectory(dir=".", prefix="gpu-check-") as folder, tempfile.TemporaryFile() as log:
            options = {"cwd": folder, "env": self.environment, "stdout": log, "stderr": log, "start_new_session": True}
            process = subprocess.Popen([sys.executable, *map(str, arguments)], **options)
            try:
                code = process.wait(limit)
            except subprocess.TimeoutExpired:
                code = None
            finally:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)  # its ranks too, which would keep their GPU memory
                process.wait()
            log.seek(0)
            output = log.read().decode(errors="replace")
        result = {"status": status_of(code, output), "wall_seconds": time.monotonic() - start}
        for brace in re.finditer(r"^\{", output, re.MULTILINE):
            with contextlib.suppress(ValueError):
                result["figures"] = json.JSONDecoder().raw_decode(output, brace.start())[0]
        return result | ({} if code == 0 else {"exit_code": code, "output": output[-6000:]})

    def add(self, name, result):
        self.results[name] = result
        print(f"{result['status']:14}{name}", flush=True)
        if "output" in result:
            print(result["output"][-1500:], flush=True)
        self.file.write_text(json.dumps({"wall_seconds": time.monotonic() - self.start, **self.results}, indent=1))

    def run(self, name, arguments, limit, judge=lambda result: result):
        """`judge` completes the result of a command that has printed figures."""
        if re.search(self.pattern, name):
            result = self.python(arguments, limit)
            self.add(name, judge(result) if "figures" in result else result)

    def cases(self, script, ranks, limit):
        """Run the cases of `script`, and start it again for the remaining ones as often as it dies."""
        deadline = time.monotonic() + limit * self.patience
        with tempfile.TemporaryDirectory() as folder:
            file, results = Path(folder, "results.json"), {}
            while True:
                file.write_text(before := json.dumps(results))
                process = self.python(
                    [script, ranks, file, self.pattern], (deadline - time.monotonic()) / self.patience
                )
                results = json.loads(after := file.read_text())
                results |= {name: process for name, result in results.items() if result["status"] == "running"}
                if process["status"] == "ok" or after == before:
                    break
        if not results and process["status"] != "ok":
            results[f"the cases on {ranks} ranks"] = process
        for name, result in results.items():
            self.add(name, result)

    def llama(self, size, system, options, limit):
        name = f"llama {size}{' with offload' * ('--offload' in options)}: "
        arguments = [ROOT / "benchmarks/gpu_llama.py", system[0], size, *system[1:], *options]
        fsdp2 = self.results.get(name + "fsdp2", {}).get("figures")
        self.run(name + " ".join(system), arguments, limit, lambda result: compared(result, fsdp2))


def status_of(code, output):
    if code is None:
        return "timed out"
    if code and re.search("out of memory|OutOfMemoryError", output):
        return "out of memory"
    return "ok" if code == 0 else "crashed" if code < 0 else "failed"


def compared(result, fsdp2):
    """Add the ratios to FSDP2's figures and the planner's errors. The loss must fall, and follow FSDP2's."""
    figures, problem = result["figures"], None
    if not figures["losses"][-1] < figures["losses"][0]:
        problem = f"The loss did not fall: {figures['losses']}"
    if fsdp2:
        figures["ratio_to_fsdp2"] = {key: figures[key] / fsdp2[key] for key in ("seconds", "allocated", "used")}
        pairs = list(zip(figures["losses"], fsdp2["losses"], strict=True))
        if not all(abs(own / other - 1) < LOSS_TOLERANCE for own, other in pairs[:LOSSES_COMPARED]):
            problem = f"The losses differ from FSDP2's: {pairs}"
    if "predicted" in figures:
        figures["prediction_error"] = {key: value / figures[key] - 1 for key, value in figures["predicted"].items()}
    return result | ({"status": "failed", "output": problem} if problem and result["status"] == "ok" else {})


def train(steps):
    """A program that runs `naught train` with the built-in GPT, and prints its losses."""
    return f"""
import json, pathlib, sys
from naught.cli import main
status = main("train --ranks 1 --device cuda --steps {steps} --sequence 32 --sample 8 --output run".split())
rows = map(json.loads, pathlib.Path("run/metrics.jsonl").read_text().splitlines())
losses = [row["loss"] for row in rows if "loss" in row]
print(json.dumps({{"losses": losses}}))
sys.exit(status or not losses[-1] < losses[0])
"""


def check_all(checks, virtual):
    """The most important checks come first, in case time runs out."""
    size, options = ("tiny", ["--sequence", "16", "--steps", "1"]) if virtual else ("1b", [])
    checks.run("machine", ["-c", MACHINE], 60)
    checks.cases(ROOT / "tests/scripts/gpu_cases.py", 1, 100)
    for system in FSDP2, NAUGHT_OVER_NCCL, NAUGHT:
        checks.llama(size, system, options, 50)
    checks.run("naught train", ["-c", train(6 if virtual else 30)], 50)
    for system in FSDP2, NAUGHT_OVER_NCCL:
        checks.llama(size, system, ["--offload", "--steps", "3", *options], 80)
    checks.cases(ROOT / "tests/scripts/gpu_cases.py", 2, 100)
    if not virtual:
        for system in FSDP2, NAUGHT_OVER_NCCL:
            checks.llama("3b", system, ["--rows", "1"], 50)
        plan = ["-m", "naught", "plan", "--parameters", "1B", "--device", "cuda", "--devices", "1", "--calibrate"]
        checks.run("calibration", [*plan, "--json"], 90, lambda each: each | {"figures": each["figures"]["machine"]})


def print_figures(results):
    for name, result in results.items():
        if "allocated" in (figures := result.get("figures", {})):
            line = "{:9.1f} ms/step {:7.2f} GB"
            sources = [figures, *([figures["predicted"]] if "predicted" in figures else [])]
            shown = (line.format(each["seconds"] * 1000, each["allocated"] / 1e9) for each in sources)
            print(f"{name:52}" + "   predicted:".join(shown))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--virtual", action="store_true", help="rehearse on the virtual GPU, with a tiny Llama")
    parser.add_argument("--only", default="", metavar="PATTERN", help="run the checks whose names match it")
    default = Path(os.environ.get("OUT") or ROOT / "runs", "gpu-check.json")
    parser.add_argument("--json", type=Path, default=default, metavar="FILE", help="default: in $OUT, or in runs/")
    args = parser.parse_args()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the running check is ended too
    args.json.parent.mkdir(parents=True, exist_ok=True)
    path = os.pathsep.join(filter(None, [str(ROOT / "src"), os.environ.get("PYTHONPATH")]))
    os.environ.update(PYTHONPATH=path, HF_HUB_OFFLINE="1", USE_HUB_KERNELS="0", GLOO_SOCKET_IFNAME="lo")
    with contextlib.ExitStack() as stack:
        if args.virtual:
            sys.path.append(str(ROOT / "tools"))
            import virtual_gpu

            # The harness gives rank r the GPU r, so the one GPU is listed twice for two ranks to share it.
            environment = stack.enter_context(virtual_gpu.session(1)).environment | {"CUDA_VISIBLE_DEVICES": "0,0"}
            checks = Checks(args.json, 4 * SECONDS, environment, args.only, patience=4)
        else:
            probe = subprocess.run([sys.executable, "-c", "import torch; torch.cuda.init()"], capture_output=True)
            if probe.returncode:
                reason = probe.stderr.decode(errors="replace").strip().rpartition("\n")[2]
                sys.exit(f"torch can use no GPU here ({reason}). `--virtual` rehearses the checks without one.")
            checks = Checks(args.json, SECONDS, os.environ | {"NAUGHT_TEST_LIMIT": "30"}, args.only)
        check_all(checks, args.virtual)
    print_figures(checks.results)
    passed = sum(result["status"] == "ok" for result in checks.results.values())
    where = " on the virtual GPU, whose times mean nothing" * args.virtual
    print(f"{passed} of {len(checks.results)} checks passed{where}. The results are in {args.json}.")
    sys.exit(0 if passed == len(checks.results) > 0 else 1)


if __name__ == "__main__":
    main()
