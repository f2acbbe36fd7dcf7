import dataclasses
import os
import subprocess
import sys

import pytest
import safetensors.torch
import torch
from train_cases import tiny, train

import naught
from naught.cli import main
from naught.console.messages import as_flags, flag
from naught.train.options import Options


@pytest.fixture
def parsed(monkeypatch):
    def parse(line):
        seen = []
        monkeypatch.setattr("naught.cli.train.run", seen.append)
        main(["train", *line.split()])
        return Options.of(seen[0])

    return parse


def test_help_imports_no_torch_and_the_library_no_optional_package():
    code = """
import contextlib, io, sys, naught.cli
for line in "--help", "train --help", "plan --help", "export --help", "doctor --help":
    with contextlib.suppress(SystemExit), contextlib.redirect_stdout(io.StringIO()):
        naught.cli.main(line.split())
print(sorted({"torch", "numpy", "safetensors"} & sys.modules.keys()))
from naught import *
import naught.train.launch, naught.train.rank
optional = "transformers accelerate lightning peft trl pyarrow tensorboard matplotlib deepspeed huggingface_hub"
print(sorted(set(optional.split()) & sys.modules.keys()))
"""
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert result.stdout == "[]\n[]\n"


@pytest.mark.parametrize(
    ("package", "flags", "extra"),
    [("pyarrow", "--data a.parquet", "parquet"), ("tensorboard", "--tensorboard", "tensorboard")],
)
def test_a_missing_extra_is_named_with_its_install_command(tmp_path, monkeypatch, capsys, package, flags, extra):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, package, None)
    (tmp_path / "a.parquet").write_bytes(b"PAR1")
    assert main(["train", *flags.split()]) == 2
    assert f'pip install ".[{extra}]"' in capsys.readouterr().err


@pytest.mark.filterwarnings("default")
def test_a_dry_run_shows_what_was_read_and_writes_nothing(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.jsonl").write_text('\n{"instruction": "Hi\\u001b", "output": "Yo"}\n{"text": "plain"}\n')
    assert main(["train", "--data", "a.jsonl", "--dry-run"]) == 0
    shown = capsys.readouterr().out
    assert "33 tokens from 1 file" in shown and "2 records (1 Alpaca, 1 text), 1 example, 5 tokens in their" in shown
    assert "from a.jsonl, line 2, as the model sees it:\n  | User: Hi?\n  | \n  | Assistant: Yo\n" in shown
    assert "The loss is on 5 of its 26 tokens:\n  ' Yo\\n\\n'\n" in shown and "  | plain\n" in shown
    assert os.listdir() == ["a.jsonl"]


def test_every_field_of_config_and_every_option_has_a_flag(capsys):
    with pytest.raises(SystemExit):
        main(["train", "--help"])
    words = capsys.readouterr().out.split()
    fields = [*dataclasses.fields(naught.Config), *dataclasses.fields(Options)]
    assert [field.name for field in fields if flag(field.name) not in words] == ["sharding"]


@pytest.mark.parametrize(
    ("line", "fields"),
    [
        ("", {}),
        ("--stage 1 --transport collective --timeout 2.5", {"stage": 1, "transport": "collective", "timeout": 2.5}),
        ("--precision FP16 --loss-scale 1024", {"precision": "fp16", "loss_scale": 1024}),
        ("--recompute --elementwise false", {"recompute": True, "elementwise": False}),
        ("--keep-gathered 1.5GB --host-copy", {"keep_gathered": 1_500_000_000, "host_copy": True}),
        ("--recompute 0.5 --offload-optimizer none", {"recompute": 0.5}),
        ("--offload-optimizer disk --output out", {"offload_optimizer": "disk", "offload_folder": "out/offload"}),
    ],
)
def test_flags_become_a_config(parsed, line, fields):
    assert parsed(line).config() == naught.Config(**fields)


def test_units_are_chosen_by_class_name(parsed):
    is_unit = parsed("--units dict list").config().units
    assert is_unit([]) and not is_unit(())


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("trian", "Did you mean train?"),
        ("train --batch_size 4", "There is no option --batch_size. Did you mean --batch-size?"),
        ("train --seq=4", "Did you mean --sequence?"),
        ("train text.txt", "'text.txt' belongs to no option"),
        ("train --stage 4", "--stage: 4 is not one of 0, 1, 2, 3"),
        ("train --transport colective", "Did you mean collective?"),
        ("train --lr-schedule cosin", "Did you mean cosine?"),
        ("train --steps many", "--steps: invalid int value: 'many'"),
        ("train --ranks 0", "--ranks must be a number from 1 up, not 0"),
        ("train --lr nan", "--lr must be a number from 0 up, not nan"),
        ("train --steps 1 --epochs 1", "--steps and --epochs both"),
        ("train --timeout soon", "timeout must be a number of seconds"),
        ("train --stage 2 --offload-parameters disk", "--offload-parameters disk needs stage 3"),
        ("train --device tpu", "--device tpu is not a device"),
        ("train --width 100", "--width must be a multiple of 32"),
        ("train --model gpt2 --layers 2", "--layers shapes a new built-in GPT"),
        ("train --model gpt2", "--model needs --data"),
        ("train --resume", "--resume needs --output"),
        ("train --encoding base64", "not a text encoding"),
        ("train --data missing.txt", "missing.txt does not exist"),
        ("train --data .", "--data . holds no file with data"),
        ("train --keep-gathered 2", "--keep-gathered: it must be a size with its unit"),
        ("train --lora 4", "--lora needs --model"),
        ("train --data empty.txt --columns promt=q", "--columns takes PART=KEY once for each part, not 'promt=q'"),
        ("train --data empty.txt --columns prompt=q", "needs completion=KEY too"),
        ("train --deepspeed missing.json", "missing.json does not exist"),
        ("train --data empty.txt", "empty.txt is empty"),
        ("train --output empty.txt", "--output empty.txt cannot be used: it is a file"),
    ],
)
@pytest.mark.filterwarnings("default")
def test_bad_input_gets_one_line_and_leaves_nothing_behind(tmp_path, monkeypatch, capsys, line, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "empty.txt").touch()
    assert main(line.split()) == 2
    [said] = capsys.readouterr().err.splitlines()
    assert said.startswith("error: ") and message in said
    assert [path.name for path in tmp_path.iterdir()] == ["empty.txt"]


def test_the_librarys_messages_name_flags_but_leave_paths_alone():
    message = 'Set stage=3, recompute=True or grad_precision="bf16". offload_folder is /a/offload_folder/stage=1.'
    expected = "Set --stage 3, --recompute or --grad-precision bf16. --offload-folder is /a/offload_folder/stage=1."
    assert as_flags(message) == expected


def test_export_gives_from_a_checkpoint_what_the_run_exported(tmp_path, capsys):
    train(tiny(tmp_path, steps=2, save_every=1))
    run, exported = tmp_path / "run", tmp_path / "exported"
    assert main(["export", str(run), str(exported)]) == 0
    files = [{file.name: file.read_bytes() for file in folder.iterdir()} for folder in (exported, run / "model")]
    assert b"Steps" in files[1].pop("README.md")  # the model card describes the run, which a checkpoint does not know
    assert files[0] == files[1]

    again = ["export", str(run / "checkpoints/step-000001"), str(exported), "--precision", "bf16"]
    assert main(again) == 2 and "--overwrite" in capsys.readouterr().err
    assert main([*again, "--overwrite"]) == 0
    weights = safetensors.torch.load_file(exported / "model.safetensors")
    assert {weight.dtype for weight in weights.values()} == {torch.bfloat16}


def test_inspect_shows_a_checkpoint_and_names_an_altered_file(tmp_path, capsys):
    train(given := tiny(tmp_path, steps=2))
    assert main(["inspect", given["output"]]) == 0
    shown = " ".join(capsys.readouterr().out.split())
    assert "Step 2" in shown and "blocks.1.mlp.up.weight" in shown and "all match" in shown

    [file] = (tmp_path / "run/checkpoints").rglob("*.safetensors")
    with file.open("r+b") as altered:
        altered.seek(-8, os.SEEK_END)
        altered.write(b"altered!")
    assert main(["inspect", given["output"]]) == 1 and file.name in capsys.readouterr().err
    assert main(["inspect", given["output"], "--no-verify"]) == 0
    assert main(["inspect", str(tmp_path / "nowhere")]) == 1 and "nowhere" in capsys.readouterr().err
