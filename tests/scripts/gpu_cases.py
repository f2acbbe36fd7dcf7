"""The cases of gpu_check.py: every feature on one GPU, against a plain process on the same GPU.

    python tests/scripts/gpu_cases.py RANKS RESULTS [PATTERN]

One rank really makes its NCCL calls, and two ranks share the GPU over gloo. A feature adds its case with `@case`.
RESULTS is a JSON file. The cases that it marks as begun are skipped, so a new process goes on after a crash.
"""

import faulthandler
import json
import os
import re
import sys
import tempfile
import time
import traceback
from pathlib import Path
from unittest import mock

sys.path.insert(1, str(Path(__file__).resolve().parents[1]))
sys.path.insert(1, str(Path(__file__).resolve().parents[2] / "tools"))

import torch
import torch.distributed as dist
from harness import meshes
from harness.mixtures import mixture, own_mixture
from harness.models import Stack, adamw, classification, convnet, language, llama, regression, sgd
from harness.oracle import OneRank, assert_same, draw, play, training
from harness.pipelines import pipeline_trains_like_one_process, points, squared_error
from harness.ranks import Ranks
from harness.workers import LIMIT
from safetensors.torch import load_file

import naught
from naught.train.models.gpt import GPT

CASES = []


def case(function):
    """`function(job, device)` runs on each job, and raises if something is wrong."""
    CASES.append(function)
    return function


def case_of_two_ranks(function):
    function.two_ranks = True
    return case(function)


def like_the_oracle(job, device, *training, **fields):
    job.trains_like_one_process(*training, device=device, backend="collective", **fields)


@case
def every_stage(job, device):
    for stage in range(4):
        like_the_oracle(job, device, Stack, sgd, regression, micro_batches=2, clip=0.5, stage=stage)
        like_the_oracle(job, device, convnet, adamw, classification, stage=stage)


@case
def ranks_on_different_paths(job, device):
    def loss(model, generator, rank, step):
        return model(torch.randn(5, 7, generator=generator).to(device), [3 - rank, step, step]).square().mean()

    for stage in 1, 2, 3:
        like_the_oracle(job, device, Stack, adamw, loss, micro_batches=lambda rank, step: 1 + rank, stage=stage)


@case
def whole_tensor_optimizers(job, device):
    like_the_oracle(job, device, Stack, lambda model: torch.optim.Adafactor(model.parameters()), regression)


@case
def a_cpu_model_moves_to_the_device_in_half_precision(job, device):
    def task(rank, precision):
        torch.manual_seed(0)
        model = Stack()
        scale = {"loss_scale": 128} if precision == "fp16" else {}
        _, optimizer = naught.shard(
            model, sgd(model), precision=precision, device=device, transport="collective", **scale
        )
        assert model.first.weight.device.type == device
        for _ in range(5):
            loss = model(torch.randn(5, 7, generator=draw(rank, 0))).float().square().mean()  # a CPU input, in fp32
            naught.backward(model, loss)
            optimizer.step()
            optimizer.zero_grad()
        naught.close(model)
        return loss.item()

    for precision in "bf16", "fp16":
        torch.testing.assert_close(job.run(task, precision), job.run(task, "fp32"), rtol=0.05, atol=0.005)


@case
def offload_and_recompute(job, device):
    def build():
        model = Stack()
        model.blocks[1].up = torch.nn.Sequential(model.blocks[1].up, torch.nn.Dropout(0.2))
        return model

    def loss(model, generator, *_):
        torch.manual_seed(generator.initial_seed())
        return regression(model, generator)

    with tempfile.TemporaryDirectory(dir=".") as folder:
        for tier, stage in ("cpu", 1), ("cpu", 3), ("disk", 2), ("disk", 3):
            fields = {"offload_optimizer": tier, "offload_activations": tier, "recompute": True, "stage": stage}
            fields |= {"offload_parameters": tier} if stage == 3 else {}
            fields |= {"offload_folder": folder} if tier == "disk" else {}
            like_the_oracle(job, device, build, adamw, loss, micro_batches=2, clip=0.5, **fields)


@case
def the_chunked_loss(job, device):
    def loss(model, generator, *_):
        hidden = model[0](torch.randn(9, 7, generator=generator).to(device))
        labels = torch.randint(11, (9,), generator=generator).to(device)
        if dist.is_initialized():
            return naught.chunked_cross_entropy(hidden, model[1], labels)
        return torch.nn.functional.cross_entropy(model[1](hidden), labels)

    like_the_oracle(job, device, lambda: torch.nn.Sequential(torch.nn.Linear(7, 5), torch.nn.Linear(5, 11)), sgd, loss)


@case
def a_checkpoint_resumes_bit_for_bit_and_loads_on_the_cpu(job, device):
    def build():
        model = torch.nn.Sequential(Stack(), torch.nn.Dropout(0.3))
        return model, adamw(model)

    def task(rank, folder, fields, resume):
        torch.manual_seed(10 * resume + rank)
        model, optimizer = naught.shard(*build(), device=device, transport="collective", **fields)
        if resume:
            naught.load(folder, model, optimizer)
        for step in range(2 * resume, 4):
            regression(model, draw(rank, step)).backward()
            optimizer.step()
            optimizer.zero_grad()
            if step == 1:
                naught.save(folder, model, optimizer, background=True)
        naught.save(f"{folder}/last", model, optimizer)
        naught.export(f"{folder}/export", model)
        weights = naught.full_state_dict(model)
        naught.close(model)
        return weights

    for fields in {"stage": 1, "precision": "bf16"}, {"elementwise": False}, {"offload_optimizer": "cpu"}:
        with tempfile.TemporaryDirectory() as folder:
            unbroken, resumed = (job.run(task, folder, fields, resume)[0] for resume in (0, 1))
            model, optimizer = build()
            naught.load(f"{folder}/last", model, optimizer)
            for weights in resumed, model.state_dict(), load_file(f"{folder}/export/model.safetensors"):
                torch.testing.assert_close(weights, unbroken, rtol=0, atol=0)


@case_of_two_ranks
def tensor_parallelism(job, device):
    def loss(model, generator, *_):
        ids = torch.randint(256, (2, 9), generator=generator).to(device)
        return naught.chunked_cross_entropy(model(ids[:, :-1], logits=False), model.head, ids[:, 1:])

    def noisy():
        model = GPT(2, 64, dropout=0.2)
        model.blocks[0].mlp.up.register_forward_hook(lambda *call: torch.nn.functional.dropout(call[-1]))
        return model

    fields = {"device": device, "tensor_parallel": 2}
    meshes.trains_like_one_process(job, lambda: GPT(2, 64), sgd, loss, **fields)
    loop, lean = training(noisy, sgd, loss), {"partition_activations": True, "offload_activations": "cpu"}
    kept = meshes.play_on_mesh(job, loop, **fields)[1][0]
    assert_same(meshes.play_on_mesh(job, loop, recompute=True, **lean, **fields)[1], kept)


@case_of_two_ranks
def expert_parallelism(job, device):
    fields = {"device": device, "expert_parallel": 2, "micro_batches": lambda rank, step: 1 + rank * step}
    meshes.trains_like_one_process(job, own_mixture, sgd, regression, expert_plan="experts", **fields)
    meshes.trains_like_one_process(job, mixture, sgd, language, recompute=True, **fields)


@case_of_two_ranks
def sequence_parallelism(job, device):
    meshes.trains_like_one_process(job, llama, sgd, language, device=device, sequence_parallel=2, sequence_tile=4)


@case
def pipelines(job, device):
    """Over gloo the activations go by way of the CPU. Links over NCCL need a GPU for each rank."""
    for stage in 1, 3:
        fields = {"device": device, "pipeline_parallel": job.size, "stage": stage}
        pipeline_trains_like_one_process(job, Stack, squared_error, points, **fields)


@case
def ways_to_send_less(job, device):
    like_the_oracle(job, device, Stack, sgd, regression, micro_batches=2, keep_gathered=1500)
    meshes.trains_like_one_process(job, Stack, sgd, regression, device=device, replicas=job.size)
    like_the_oracle(job, device, Stack, sgd, regression, steps=1, quantize=True, tolerance=0.05)


@case
def the_trace(job, device):
    def task(rank, size, path):
        with mock.patch.dict(os.environ, NAUGHT_TRACE=path):
            play(training(Stack, sgd, regression), OneRank(rank, size, {"device": device, "transport": "collective"}))

    with tempfile.NamedTemporaryFile() as file:
        job.run(task, job.size, file.name)
        spans = [event for event in json.load(file) if event["ph"] == "X"]
    assert {span["cat"] for span in spans} >= {"gather", "reduce", "wait", "step"}
    assert all(span["dur"] >= 0 for span in spans)


def main(ranks, path, pattern=""):
    torch.backends.cudnn.allow_tf32 = False  # as on the ranks
    faulthandler.enable()
    job, file = Ranks(int(ranks), "nccl" if ranks == "1" else "gloo"), Path(path)
    usable = [check for check in CASES if job.size > 1 or not hasattr(check, "two_ranks")]
    cases = {f"{check.__name__}, {ranks} over {job.group_backend}": check for check in usable}
    results = {name: {"status": "not run"} for name in cases if re.search(pattern, name)} | json.loads(file.read_text())
    for name in [name for name, result in results.items() if result["status"] == "not run"]:
        file.write_text(json.dumps(results | {name: {"status": "running"}}))
        faulthandler.dump_traceback_later(2 * LIMIT, exit=True)  # the harness ends only a hang of the ranks
        start = time.monotonic()
        try:
            cases[name](job, "cuda")
            results[name] = {"status": "ok"}
        except Exception:
            results[name] = {"status": "failed", "output": traceback.format_exc()}
        results[name]["wall_seconds"] = time.monotonic() - start
        file.write_text(json.dumps(results))
        torch.cuda.synchronize()  # raises if the case has ruined this process's CUDA context
    job.stop()


if __name__ == "__main__":
    main(*sys.argv[1:])
