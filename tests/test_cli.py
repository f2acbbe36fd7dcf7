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
from naught.train.messages import as_flags
from naught.train.options import Options, flag


@pytest.fixture
def parsed(monkeypatch):
    def parse(line):
        seen = []
        monkeypatch.setattr("naught.cli.train.run", seen.append)
        main(["train", *line.split()])
        return Options.of(seen[0])

    return parse


def test_help_imports_no_torch():
    code = "import sys, naught.cli\ntry: naught.cli.main(['train', '--help'])\nfinally: print('torch' in sys.modules)"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert result.stdout.endswith("False\n")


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
        ("train --data .", "--data . is a folder"),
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
