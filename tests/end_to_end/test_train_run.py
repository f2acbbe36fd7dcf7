import io
import json
import os
from pathlib import Path
from xml.etree import ElementTree

import pytest
import safetensors.torch
import torch
from train_cases import (
    TEXT,
    assert_matches_plain_run,
    metrics,
    plain_run,
    prepare,
    run_job,
    sgd,
    tiny,
    train,
    write_records,
)

import naught
from naught import CheckpointError, ConfigError
from naught.console.progress import Progress
from naught.launcher.failures import exhausted
from naught.train.data.batches import SampleOrder
from naught.train.job import Job
from naught.train.loop import Run
from naught.train.models.gpt import GPT
from naught.train.output import Output
from naught.train.prepare import dry_run, prepared


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


@pytest.mark.parametrize(("stage", "micro_batch"), [(3, None), (3, 2), (0, 1)])
def test_a_run_matches_plain_pytorch_for_any_micro_batch(tmp_path, stage, micro_batch):
    job = prepare(given := tiny(tmp_path, stage=stage, micro_batch=micro_batch))
    run_job(job)
    assert_matches_plain_run(given, job)
    assert metrics(given, "step") == [1, 2, 3, 4, 5, 6] and len(set(metrics(given, "tokens"))) > 1


@pytest.mark.parametrize(
    ("size", "batch_size", "micro_batch", "transport", "stage"),
    [
        (2, 5, 1, "collective", 3),
        (3, 7, 2, "shared", 3),
        (3, 2, None, "collective", 3),
        (3, 4, 1, "collective", 2),
        (2, 1, None, "shared", 1),
    ],
)
def test_ranks_with_unequal_shares_or_none_match_plain_pytorch(
    tmp_path, ranks, size, batch_size, micro_batch, transport, stage
):
    given = tiny(tmp_path, batch_size=batch_size, micro_batch=micro_batch, transport=transport, stage=stage)
    job = prepare(given, size)
    ranks(size).run(lambda rank: run_job(job))
    assert_matches_plain_run(given, job)


PAIRS = [("Square" + " it" * (i % 4) + f" {i}:", " " + str(i * i) * (1 + i * 5 % 7)) for i in range(11)]


@pytest.mark.parametrize(
    ("size", "flags"),
    [
        (1, {"micro_batch": 2}),
        (2, {"micro_batch": 1, "transport": "collective"}),
        (3, {"stage": 2}),
        (2, {"pipeline_parallel": 2, "micro_batch": 2}),
        (4, {"pipeline_parallel": 2, "micro_batch": 1, "transport": "collective"}),
        (2, {"tensor_parallel": 2, "micro_batch": 3}),
    ],
    ids=str,
)
def test_the_loss_is_the_mean_over_the_steps_answer_tokens_for_any_split(tmp_path, ranks, size, flags):
    data = write_records(tmp_path, [{"prompt": prompt, "completion": answer} for prompt, answer in PAIRS])
    given = tiny(tmp_path, data=data, deepspeed=sgd(tmp_path), sequence=None, width=64, steps=3, **flags)
    job = prepare(given, size)
    run_job(job) if size == 1 else ranks(size).run(lambda rank: run_job(job))

    torch.manual_seed(0)
    model, order, losses, counts = GPT(2, 64), SampleOrder(11, held_out=2, seed=0), [], []
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

    def token_losses(indices):
        for prompt, answer in (PAIRS[index] for index in indices):
            row = torch.tensor(list(f"{prompt}{answer}\n\n".encode()))
            yield torch.nn.functional.cross_entropy(model(row[None])[0, :-1], row[1:], reduction="none")[
                len(prompt) - 1 :
            ]

    for step in range(3):
        each = torch.cat(list(token_losses(order.take(5 * step, 5))))
        each.mean().backward()
        losses.append(each.mean().item())
        counts.append(len(each))
        optimizer.step()
        optimizer.zero_grad()
    assert metrics(given, "tokens") == counts and metrics(given) == pytest.approx(losses, abs=1e-5)
    held_out = torch.cat(list(token_losses(order.held_out))).mean().item()
    assert metrics(given, "held_out_loss") == pytest.approx([held_out], abs=1e-5)
    exported = safetensors.torch.load_file(tmp_path / "run/model/model.safetensors")
    torch.testing.assert_close(exported, dict(model.state_dict()), rtol=1e-5, atol=1e-5)


def test_the_plot_and_tensorboard_have_each_step_once_after_a_crash(tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    train(given := tiny(tmp_path, save_every=2, eval_every=2, tensorboard=True))
    output = Output(given["output"])
    output.checkpoint(6).rename(output.unfinished)
    train({"resume": True, "output": given["output"]})
    events = EventAccumulator(str(output.tensorboard)).Reload()
    assert [event.step for event in events.Scalars("loss")] == [1, 2, 3, 4, 5, 6]
    measured = metrics(given, "initial_held_out_loss") + metrics(given, "held_out_loss")
    assert [event.step for event in events.Scalars("held_out_loss")] == [0, 2, 4, 6]
    assert [event.value for event in events.Scalars("held_out_loss")] == pytest.approx(measured)

    training, held_out = (line.get("points").split() for line in ElementTree.parse(output.plot).findall("{*}polyline"))
    heights = torch.tensor([[-float(point.split(",")[1]) for point in training], metrics(given)])
    assert len(held_out) == 4 and heights.corrcoef()[0, 1] > 0.999


def test_data_is_tokenized_again_only_when_it_has_changed(tmp_path):
    def written(**changes):
        prepare(tiny(tmp_path, **changes))
        return os.stat(tmp_path / "run/tokens/text.bin").st_ino

    first = written()
    assert written(lr=0.5) == first
    (tmp_path / "text.txt").write_text(TEXT.upper())
    assert written() != first and (tmp_path / "run/tokens/text.bin").read_text() == TEXT.upper()


def test_ranks_and_steps_draw_different_dropout_masks(tmp_path, ranks):
    job = prepare(tiny(tmp_path, batch_size=4, steps=2, held_out=0, sample=0, dropout=0.5), 2)

    def masks(rank):
        run, seen = Run(job, Progress(silent=True)), []
        run.model.blocks[0].dropout.register_forward_hook(lambda *args: seen.append(str((args[-1] == 0).tolist())))
        run.train(lambda: 0)
        naught.close(run.model)
        return seen

    drawn = [mask for rank in ranks(2).run(masks) for mask in rank]
    assert len(set(drawn)) == len(drawn) == 8


def test_the_exported_gpt_is_the_trained_one(tmp_path):
    job = prepare(tiny(tmp_path))
    assert "Sample:\n" in run_job(job)
    model = GPT(**json.loads((tmp_path / "run/model/config.json").read_text()))
    model.load_state_dict(safetensors.torch.load_file(tmp_path / "run/model/model.safetensors"))
    tokens = torch.tensor([list(TEXT.encode()[:16])])
    torch.testing.assert_close(model(tokens), plain_run(job)[0](tokens), rtol=1e-4, atol=1e-4)


def test_the_gpt_does_not_see_ahead():
    model, tokens = GPT(2, 64), torch.arange(12)[None]
    torch.testing.assert_close(model(tokens)[:, :5], model(tokens[:, :5]))


def test_a_stopped_run_resumes_bit_for_bit_with_dropout_and_its_own_flags(tmp_path):
    whole = tiny(tmp_path, dropout=0.2, lr=0.01, output=str(tmp_path / "whole"))
    given = tiny(tmp_path, dropout=0.2, lr=0.01)
    train(whole)
    assert f"naught train --resume --output {given['output']}" in train(given, stop_after=4)
    assert len(metrics(given)) == 4 and not (tmp_path / "run/model").exists()
    os.remove(given["data"][0])
    train({"resume": True, "output": given["output"]})
    assert metrics(given) == metrics(whole)
    assert len({(tmp_path / run / "model/model.safetensors").read_bytes() for run in ("run", "whole")}) == 1


def test_after_a_crash_the_steps_since_the_last_checkpoint_are_recorded_once(tmp_path):
    train(given := tiny(tmp_path, save_every=2, keep=2))
    before, output = metrics(given), Output(given["output"])
    assert output.saved_steps() == [4, 6]
    output.checkpoint(6).rename(output.unfinished)
    with output.metrics.open("a") as file:
        file.write('{"step": 7, "lo')
    train({**given, "resume": True})
    assert metrics(given) == before and output.saved_steps() == [4, 6]


def test_a_finished_run_can_be_made_longer_and_keeps_the_users_files(tmp_path):
    train(given := tiny(tmp_path, steps=2))
    model = tmp_path / "run/model"
    assert sorted(os.listdir(model)) == ["README.md", "config.json", "model.safetensors"]
    (model / "notes").mkdir()
    (model / "notes/mine.txt").write_text("mine")
    (model / "model-best.safetensors").write_text("mine")
    train({"resume": True, "output": given["output"], "steps": 3})
    assert "| Steps | 3 of" in (model / "README.md").read_text()
    (model / "README.md").write_text((model / "README.md").read_text().replace("# run", "# Mine"))
    before = contents(model)
    train({"resume": True, "output": given["output"], "epochs": 2})
    assert metrics(given, "step") == [1, 2, 3, 4] and len(before) == 5
    assert [path.name for path, data in before.items() if path.read_bytes() != data] == ["model.safetensors"]


def test_a_damaged_checkpoint_is_refused_with_the_way_to_the_one_before(tmp_path):
    train(given := tiny(tmp_path, steps=2, save_every=1))
    largest = max(contents(tmp_path / "run/checkpoints/step-000002"), key=os.path.getsize)
    os.truncate(largest, 100)
    with pytest.raises(CheckpointError, match=r"checkpoint before it, delete .*step-000002"):
        train({**given, "resume": True, "steps": 3})


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({}, "holds an earlier run.*--resume.*--overwrite"),
        ({"resume": True, "batch_size": 4}, "--batch-size is 4, but the run in .* has 5"),
        ({"resume": True, "seed": 1}, "--seed is 1"),
        ({"resume": True, "pack": True}, "--pack is True"),
        ({"resume": True, "optimizer": "sgd"}, "--optimizer is sgd"),
        ({"resume": True, "width": 64}, "--width is 64"),
        ({"resume": True, "steps": 1}, "at step 2, past its end"),
        ({"resume": True, "data": [__file__]}, "not what the run in .* was trained on"),
        ({"overwrite": True, "held_out": 99}, "leaves nothing to train on"),
        ({"overwrite": True, "data": ["run/model/config.json"]}, "--overwrite would delete run/model/config.json"),
    ],
)
def test_a_refused_run_leaves_the_earlier_one_as_it_was(tmp_path, monkeypatch, changes, message):
    monkeypatch.chdir(tmp_path)
    train(given := tiny(tmp_path, steps=2))
    before = contents(tmp_path)
    with pytest.raises((ConfigError, CheckpointError), match=message):
        prepare({**given, **changes})
    if changes.get("resume"):
        with pytest.raises((ConfigError, CheckpointError), match=message):
            dry_run({**given, **changes}, Progress(silent=True))
    assert contents(tmp_path) == before


def test_overwrite_replaces_the_run_and_nothing_else(tmp_path):
    train(given := tiny(tmp_path, steps=3))
    (tmp_path / "run/notes.txt").write_text("mine")
    train({**given, "steps": 1, "overwrite": True})
    assert metrics(given, "step") == Output(given["output"]).saved_steps() == [1]
    assert (tmp_path / "run/notes.txt").read_text() == "mine"


def test_a_model_folder_that_is_not_ours_is_never_deleted(tmp_path):
    (tmp_path / "run/model").mkdir(parents=True)
    (tmp_path / "run/model/network.py").write_text("mine")
    with pytest.raises(ConfigError, match="no run of naught train made it"):
        prepare(tiny(tmp_path, overwrite=True))


def test_two_jobs_cannot_share_a_folder(tmp_path):
    with prepared(tiny(tmp_path), Progress(silent=True)), pytest.raises(ConfigError, match="another job is writing"):
        prepare(tiny(tmp_path))


def test_with_no_flags_the_job_is_the_built_in_gpt_on_the_standard_library_in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    first, second = prepare({}), prepare({})
    assert (first.output, second.output) == ("runs/run-1", "runs/run-2")
    assert first.tokens.count > 10**6 and first.held_out == 32
    assert Job.loads(first.dumps()).dumps() == first.dumps()


@pytest.mark.parametrize(("native", "precision"), [(True, "bf16"), (False, "fp32")])
def test_the_default_precision_follows_the_hardware(tmp_path, monkeypatch, native, precision):
    monkeypatch.setattr("naught.hardware.has_native_bf16", lambda device: native)
    assert prepare(tiny(tmp_path, precision=None)).options.config().precision == precision


@pytest.mark.parametrize(
    ("schedule", "after_warmup"),
    [("cosine", [1, 0.775, 0.325, 0.1]), ("linear", [1, 0.7, 0.4, 0.1]), ("constant", [1, 1, 1, 1])],
)
def test_the_rate_warms_up_and_then_follows_its_schedule(tmp_path, schedule, after_warmup):
    job = prepare(tiny(tmp_path, lr=1.0, warmup=2, lr_schedule=schedule))
    assert [job.learning_rate(step) for step in range(1, 7)] == pytest.approx([0.5, 1, *after_warmup])


@pytest.mark.filterwarnings("ignore::naught.NaughtWarning")
def test_a_skipped_step_is_marked_and_its_line_is_still_json(tmp_path):
    train(given := tiny(tmp_path, precision="fp16", loss_scale=1e30, steps=1, sample=0))
    assert metrics(given, "skipped") == [True] and metrics(given, "grad_norm") == [None]


def test_a_terminal_gets_one_line_that_redraws_and_a_file_gets_plain_lines(monkeypatch):
    monkeypatch.setenv("COLUMNS", "40")
    monkeypatch.setenv("TERM", "xterm")
    file, terminal = io.StringIO(), io.StringIO()
    terminal.isatty = lambda: True
    for progress in (Progress(file), Progress(terminal)):
        progress.status("step 5/10", 0.5, "loss 1.0  0:05 left", force=True)
        progress.status("step 6/10", 0.6, "too soon after the last")
    assert file.getvalue() == "step 5/10  loss 1.0  0:05 left\n"
    assert terminal.getvalue() == "\rstep 5/10 |###5   | loss 1.0  0:05 left\x1b[K"


def test_a_failed_allocation_is_recognized_as_out_of_memory():
    with pytest.raises(RuntimeError) as caught:
        torch.empty(2**60, dtype=torch.uint8)
    assert exhausted(caught.value) == "host" and exhausted(RuntimeError("shapes differ")) is None
    assert exhausted(torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB.")) == "gpu"
