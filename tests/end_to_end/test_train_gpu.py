"""`naught train` on the virtual GPU: one host wait in a step, and no download."""

import io
from unittest import mock

import pytest
import virtual_gpu
from test_train_pretrained import fine_tuning, saved
from train_cases import prepare, tiny

import naught
from naught.console.progress import Progress
from naught.train.loop import Run


def waits_of_a_step(rank, job):
    run = Run(job, Progress(io.StringIO()))
    for _ in range(3):
        with virtual_gpu.recording() as step:
            run._take_step(lambda: 0)
    naught.close(run.model)
    return [str(wait) for wait in step.host_waits]


def prepare_on_gpu(rank, given):
    return None if rank else prepare(given, 2)


@pytest.mark.parametrize("model", ["built-in", "llama with LoRA", "gemma2"])
def test_a_step_of_several_micro_batches_waits_once(ranks, tmp_path, model):
    changes = {"device": "cuda", "precision": "bf16", "batch_size": 4, "micro_batch": 1}
    changes["lora"] = 2 if "LoRA" in model else None
    if model != "built-in":
        saved(tmp_path / "base", model.split()[0])
    given = (tiny if model == "built-in" else fine_tuning)(tmp_path, **changes)
    job, _ = ranks(2).run(prepare_on_gpu, given, backend="cuda")
    for waits in ranks(2).run(waits_of_a_step, job, backend="cuda"):
        assert len(waits) == 1, waits


def kernel_lookups(rank, folder, options):
    with mock.patch.dict("os.environ", USE_HUB_KERNELS="1"), mock.patch("transformers.modeling_utils.kernelize") as hub:
        naught.shard(model := naught.from_pretrained(folder, **options), device="cuda")
        model.train().eval()
        naught.close(model)
    return hub.call_count


def test_kernels_come_from_the_hub_only_on_request(ranks, tmp_path):
    pytest.importorskip("kernels")
    saved(tmp_path, tokenizer=False)
    for options, asks in ({}, False), ({"use_kernels": False}, False), ({"use_kernels": True}, True):
        assert [bool(count) for count in ranks(1).run(kernel_lookups, tmp_path, options, backend="cuda")] == [asks]
