"""Packing, evaluation data, optimizers, adapters and trackers of `naught train`, against plain PyTorch."""

import json
import random
import re
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
import transformers
from train_cases import RECIPES, TEXT, as_arguments, metrics, prepare, run_job, tiny, train, write_records
from train_models import CHATS, fine_tuning, saved

from naught import ConfigError, cli
from naught.train.data.batches import SampleOrder, Sequences
from naught.train.data.packing import Packs, held_out_of
from naught.train.models.gpt import GPT
from naught.train.output import Output

pytestmark = pytest.mark.filterwarnings("ignore:The loss of .* needs all the logits")
RECORDS = [{"messages": chat} for chat in CHATS]


def exported(given):
    return safetensors.torch.load_file(Path(given["output"]) / "model/model.safetensors")


def test_packs_hold_each_training_sequence_once_with_little_padding():
    choose = random.Random(0)
    lengths = np.array([min(2048, 1 + int(choose.lognormvariate(5, 1))) for _ in range(1000)])
    packs, sizes = Packs(3, lengths, 2048, held_out=10), np.concatenate([[2048] * 3, lengths])
    rows = [packs[row] for row in range(len(packs))]
    assert sorted([index for row in rows for index in row] + held_out_of(1003, 10)) == list(range(1003))
    filled = [sizes[row].sum() for row in rows]
    assert max(filled) == 2048 and packs.padding == pytest.approx(1 - np.mean(filled) / 2048) and packs.padding < 0.02


NO_DROPOUT = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}


@pytest.mark.parametrize(
    ("kind", "settings", "flags", "size"),
    [
        (None, {}, {"recompute": True}, 1),
        ("llama", {}, {"recompute": True}, 1),
        ("gpt2", NO_DROPOUT, {"attn_implementation": "eager"}, 1),
        ("mistral", {"sliding_window": 5}, {}, 1),
        ("llama", {}, {"device": "cuda"}, 2),
        pytest.param(None, {}, {"pipeline_parallel": 2}, 2, marks=pytest.mark.slow),
        pytest.param("llama", {}, {"pipeline_parallel": 2, "transport": "collective"}, 2, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_packed_examples_train_as_they_do_alone(tmp_path, request, kind, settings, flags, size):
    common = {"data": write_records(tmp_path, RECORDS), "sequence": 200, "held_out": 1, "steps": 2, "sample": 0}
    common |= {"optimizer": "sgd", "lr": 0.1, "clip": 0}
    if kind:
        saved(tmp_path / "base", kind, max_position_embeddings=200, **settings)
    make = fine_tuning if kind else tiny
    train(alone := make(tmp_path, **common, batch_size=6, output=str(tmp_path / "alone")))
    rows = prepare(make(tmp_path, **common, pack=True)).rows
    assert 1 < rows < 4
    packed = make(tmp_path, **common, pack=True, batch_size=rows, **flags)
    if size == 1:
        train(packed)
    else:
        group, backend = request.getfixturevalue("ranks"), flags.get("device")
        (job,) = group(1).run(lambda rank: prepare(packed, size), backend=backend)
        group(size).run(lambda rank: run_job(job), backend=backend)
    for name in "tokens", "loss", "grad_norm", "held_out_loss":
        assert metrics(packed, name) == pytest.approx(metrics(alone, name), rel=1e-5)
    torch.testing.assert_close(exported(packed), exported(alone), rtol=1e-5, atol=1e-5)
    if flags.get("device"):  # The virtual GPU calls itself an H100, whose data sheet has 67 TFLOPS in fp32.
        assert metrics(packed, "mfu") == pytest.approx([each / 67 for each in metrics(packed, "tflops")])
    flops = [np.multiply(metrics(run, "tflops"), metrics(run, "seconds")) for run in (alone, packed)]
    assert flops[1] * size == pytest.approx(flops[0], rel=0.05)  # Packed rows also hold the examples' last line breaks.


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize(("kind", "attention"), [(None, None), ("llama", "sdpa"), ("llama", "eager")])
def test_packing_adds_no_error_to_that_of_half_precision(tmp_path, kind, attention, precision):
    """A mask that overflowed, or positions that were rounded, would show only here."""
    common = {"data": write_records(tmp_path, RECORDS), "sequence": 200, "held_out": 1, "steps": 1, "sample": 0}
    common |= {"optimizer": "sgd", "lr": 0.1, "clip": 0, "attn_implementation": attention, "batch_size": 6}
    if kind:
        saved(tmp_path / "base", kind, max_position_embeddings=200)
    make, half = fine_tuning if kind else tiny, {"precision": precision}
    half |= {"loss_scale": 128.0} if precision == "fp16" else {}
    packing = {"pack": True, "batch_size": prepare(make(tmp_path, **common, pack=True)).rows}
    ways = {"exact": {}, "alone": half, "packed": half | packing}
    runs = {name: make(tmp_path, **common | flags, output=str(tmp_path / name)) for name, flags in ways.items()}
    for run in runs.values():
        train(run)
    exact, alone, packed = (
        torch.cat([each.flatten().float() for each in exported(run).values()]) for run in runs.values()
    )
    assert 0 < (packed - exact).norm() < 1.5 * (alone - exact).norm()
    assert metrics(runs["packed"], "loss") == pytest.approx(metrics(runs["alone"], "loss"), rel=2e-3)


def test_the_best_checkpoint_on_the_eval_data_is_kept_and_exported_after_a_resume(tmp_path):
    (other := tmp_path / "other.txt").write_text("A quiet zebra; QUIZ BOX JIVE!")
    given = tiny(tmp_path, eval_data=[str(other)], held_out=None, eval_every=1, keep_best=True, keep=1, lr=0.02)
    job = prepare(given)
    assert job.held_out == 0
    run_job(job, stop_after=4)
    other.unlink()
    train({"resume": True, "output": given["output"]})
    losses = metrics(given, "held_out_loss")
    best = 1 + losses.index(min(losses))
    assert best < 4 and Output(given["output"]).saved_steps() == [best, 6]
    (model := GPT(2, 32)).load_state_dict(exported(given))
    batch = Sequences(tmp_path / "run/eval-tokens", job.eval_tokens, 16).batch([0, 1])
    loss = torch.nn.functional.cross_entropy(model(batch.inputs).flatten(0, 1), batch.labels.flatten())
    assert loss.item() == pytest.approx(min(losses), abs=1e-5)
    with pytest.raises(ConfigError, match="--eval-data is not what the run"):
        prepare({"resume": True, "output": given["output"], "eval_data": [__file__]})


def test_a_saved_data_set_gives_its_splits_to_training_and_evaluation(tmp_path):
    import datasets

    rows = {"train": RECORDS[:5], "test": RECORDS[5:]}
    datasets.DatasetDict({n: datasets.Dataset.from_list(r) for n, r in rows.items()}).save_to_disk(tmp_path / "set")
    folder, flags = [str(tmp_path / "set")], {"held_out": None, "sequence": None}
    job = prepare(tiny(tmp_path, data=folder, eval_data=folder, **flags))
    for split, tokens in ("train", job.tokens), ("test", job.eval_tokens):
        assert tokens == prepare(tiny(tmp_path, data=write_records(tmp_path, rows[split]), **flags)).tokens
        assert tokens == prepare(tiny(tmp_path, data=[f"{folder[0]}/{split}"], **flags)).tokens


def test_a_data_sets_repository_is_read_by_config_and_split(tmp_path, monkeypatch):
    """`load_dataset` takes a folder with the layout of a repository on the hub."""
    import datasets

    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    rows = {name: [{"text": f"{name} {i} {TEXT}"} for i in range(4)] for name in ("en/train", "en/test", "de/train")}
    for name, records in rows.items():
        (file := tmp_path / f"repo/{name}.jsonl").parent.mkdir(parents=True, exist_ok=True)
        file.write_text("".join(json.dumps(record) + "\n" for record in records))
    configs = [{"config_name": each, "data_dir": each} for each in ("de", "en")]
    (tmp_path / "repo/README.md").write_text(f"---\nconfigs: {json.dumps(configs)}\n---\n")

    def tokens(**given):
        job = prepare(tiny(tmp_path, held_out=None, overwrite=True, **given))
        return job.tokens, job.eval_tokens

    name = f"hf:{tmp_path}/repo"
    train, test = tokens(data=[f"{name}:en@train[:50%]"], eval_data=[f"{name}:en"])
    assert f"{name}:en@train[:50%]" in (tmp_path / "run/run.yaml").read_text()
    assert train == tokens(data=write_records(tmp_path, rows["en/train"][:2]))[0]
    assert test == tokens(data=write_records(tmp_path, rows["en/test"]))[0]
    for wrong, advice in (name, f"{name}:de"), (f"{name}:fr", "'de', 'en'"), (f"{name}:de@test", "train"):
        with pytest.raises(ConfigError, match=re.escape(advice)):
            tokens(data=[wrong])


@pytest.mark.parametrize(
    ("name", "words", "kind", "settings"),
    [
        ("sgd", ["momentum=0.9"], torch.optim.SGD, {"momentum": 0.9}),
        ("Adafactor", [], torch.optim.Adafactor, {}),
        ("muon", [], torch.optim.Muon, {"adjust_lr_fn": "match_rms_adamw"}),
        ("torch.optim.RAdam", ["betas=0.8,0.9"], torch.optim.RAdam, {"betas": (0.8, 0.9)}),
    ],
)
def test_an_optimizer_trains_and_resumes_as_in_plain_pytorch(tmp_path, name, words, kind, settings):
    job = prepare(given := tiny(tmp_path, optimizer=name, optimizer_args=words, steps=3, lr=0.01, clip=0, sample=0))
    run_job(job, stop_after=1)
    train({"resume": True, "output": given["output"]})

    torch.manual_seed(0)
    model, optimizers = GPT(2, 32), []
    for key, parameter in model.named_parameters():
        group = [{"params": [parameter], "weight_decay": 0.1 * (parameter.ndim == 2)}]
        other = name == "muon" and (parameter.ndim == 1 or key == "embedding.weight")
        optimizers.append(torch.optim.AdamW(group, betas=(0.9, 0.95)) if other else kind(group, **settings))
    sequences, losses = Sequences(tmp_path / "run/tokens", job.tokens, 16), []
    for step in range(3):
        batch = sequences.batch(SampleOrder(len(sequences), 2, 0).take(5 * step, 5))
        (
            loss := torch.nn.functional.cross_entropy(model(batch.inputs).flatten(0, 1), batch.labels.flatten())
        ).backward()
        losses.append(loss.item())
        for optimizer in optimizers:
            optimizer.param_groups[0]["lr"] = job.learning_rate(step + 1)
            optimizer.step()
            optimizer.zero_grad()
    # Muon orthogonalizes in bf16, where the order of a sum's terms shows.
    assert metrics(given) == pytest.approx(losses, rel=1e-3 if name == "muon" else 1e-5)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"optimizer": "adafacter"}, "Did you mean adafactor"),
        ({"optimizer": "nowhere.Lion"}, "cannot be imported"),
        ({"optimizer": "torch.nn.Linear"}, "no subclass"),
        ({"optimizer_args": ["momentum=0.9"]}, "cannot be built: .*momentum"),
        ({"optimizer_args": ["lr=1"]}, "Give --lr 1"),
        ({"merge": True}, "--merge needs --lora"),
        ({"keep_best": True, "held_out": 0}, "nothing is held out"),
        ({"eval_data": [__file__]}, "--eval-data and --held-out"),
        ({"data": [__file__], "eval_data": [__file__], "held_out": None}, "in both --data and --eval-data"),
        ({"data": ["org/name"]}, "give hf:org/name"),
    ],
)
def test_bad_flags_are_refused_before_anything_is_written(tmp_path, flags, message):
    with pytest.raises(ConfigError, match=message):
        prepare(tiny(tmp_path, **flags))
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("tied", "flags"),
    [
        (False, {"dora": True, "lora_dropout": 0.1}),
        (False, {"train_whole": ["embed_tokens", "lm_head"]}),
        (True, {"train_whole": ["embed_tokens"]}),
    ],
    ids=str,
)
def test_the_merged_model_and_the_adapter_both_give_the_held_out_loss(tmp_path, tied, flags):
    import peft

    base = saved(tmp_path / "base", tie_word_embeddings=tied)
    job = prepare(given := fine_tuning(tmp_path, lora=2, merge=True, lr=0.02, held_out=1, steps=2, **flags))
    run_job(job)
    sequences = Sequences(tmp_path / "run/tokens", job.tokens, job.sequence)
    batch = sequences.batch([len(sequences) // 2])
    merged = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "run/model")
    adapted = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "run/adapter")
    for model, name in (base, "initial_held_out_loss"), (merged, "held_out_loss"), (adapted, "held_out_loss"):
        loss = torch.nn.functional.cross_entropy(model(batch.inputs).logits[0], batch.labels[0])
        assert metrics(given, name) == pytest.approx([loss.item()], abs=1e-4)
    config = json.loads((tmp_path / "run/adapter/adapter_config.json").read_text())
    assert (config["use_dora"], config["lora_dropout"]) == (job.options.dora, job.options.lora_dropout)
    assert merged.state_dict().keys() == base.state_dict().keys()
    assert torch.equal(merged.lm_head.weight, base.lm_head.weight) == ("lm_head" not in job.options.train_whole)
    assert "of rank 2, merged" in (tmp_path / "run/model/README.md").read_text()


@pytest.mark.slow
@pytest.mark.parametrize("recipe", RECIPES, ids=lambda path: path.name)
def test_a_recipe_runs_on_a_tiny_model(tmp_path, monkeypatch, recipe):
    if recipe.stem == "qlora":
        pytest.importorskip("bitsandbytes")
    saved(tmp_path / "base", hidden_size=64, intermediate_size=64, max_position_embeddings=200)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("naught.cli.train.run", train)
    flags = {"model": "base", "data": write_records(tmp_path, RECORDS), "sequence": 200, "held_out": 1, "steps": 2}
    cli.main(["train", "--config", str(recipe), *as_arguments(flags | {"output": "run", "batch_size": 2, "sample": 2})])
    assert metrics({"output": "run"}, "held_out_loss") < metrics({"output": "run"}, "initial_held_out_loss")
    assert transformers.AutoModelForCausalLM.from_pretrained("run/model").config.hidden_size == 64


@pytest.mark.slow
def test_compiled_blocks_train_as_plain_ones(tmp_path, monkeypatch):
    graphs, compile = [], torch.compile
    monkeypatch.setattr(torch, "compile", lambda f: compile(f, backend=lambda g, _: graphs.append(g) or g.forward))
    saved(tmp_path / "base", max_position_embeddings=200)
    common = {"data": write_records(tmp_path, RECORDS), "sequence": 200, "pack": True, "batch_size": 2, "steps": 2}
    train(plain := fine_tuning(tmp_path, **common, output=str(tmp_path / "plain")))
    train(compiled := fine_tuning(tmp_path, **common, compile=True))
    assert graphs and metrics(compiled, "grad_norm") == pytest.approx(metrics(plain, "grad_norm"), rel=1e-5)


@pytest.mark.slow
def test_mlflow_gets_one_run_with_every_step(tmp_path, monkeypatch):
    for name in "DISABLE_TELEMETRY", "ALLOW_FILE_STORE":
        monkeypatch.setenv(f"MLFLOW_{name}", "true")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", (tmp_path / "mlruns").as_uri())
    mlflow = pytest.importorskip("mlflow")
    train(given := tiny(tmp_path, mlflow="trial", steps=3), stop_after=1)
    train({"resume": True, "output": given["output"]})
    [run] = mlflow.search_runs(experiment_names=["trial"], output_format="list")
    history = mlflow.MlflowClient().get_metric_history(run.info.run_id, "loss")
    assert sorted((each.step, each.value) for each in history) == list(enumerate(metrics(given), 1))
    assert run.data.params["batch_size"] == "5" and run.info.status == "FINISHED"


@pytest.mark.slow
def test_wandb_gets_one_run_with_every_step(tmp_path, monkeypatch):
    settings = {
        "MODE": "offline",
        "ERROR_REPORTING": "false",
        "CONSOLE": "off",
        "CACHE_DIR": tmp_path,
        "CONFIG_DIR": tmp_path,
    }
    for name, value in settings.items():
        monkeypatch.setenv(f"WANDB_{name}", str(value))
    wandb = pytest.importorskip("wandb")
    try:
        train(given := tiny(tmp_path, wandb="trial", steps=3), stop_after=1)
        train({"resume": True, "output": given["output"]})
    finally:
        wandb.teardown()
    logs = list((tmp_path / "run/wandb").glob("offline-run-*/*.wandb"))
    written = b"".join(path.read_bytes() for path in logs)
    assert len({path.name for path in logs}) == 1 and all(str(loss).encode() in written for loss in metrics(given))
