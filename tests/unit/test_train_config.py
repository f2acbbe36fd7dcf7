"""`naught train --config`, and the file that each run writes."""

import pytest
from train_cases import RECIPES, as_arguments, prepare, tiny

from naught import cli
from naught.train.options import Options


@pytest.fixture
def parsed(monkeypatch, capsys, tmp_path):
    """Returns the flags that the command would run with, or its error."""
    monkeypatch.setattr("naught.cli.train.run", lambda given: given)

    def parsed(text, *flags):
        if text is not None:
            (tmp_path / "a.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
            flags = "--config", str(tmp_path / "a.yaml"), *flags
        given = cli.main(["train", *flags])
        return capsys.readouterr().err if given == 2 else given

    return parsed


FILE = """\
# mine
data: [a.txt, b.txt]
lr: 2e-5
Batch-Size: 4
prompt: no
pack: yes
epochs: 2
recompute: 0.5
host_copy: on
warmup:
keep_gathered: 1GB
columns: {text: body}
optimizer_args:
  betas: [0.9, 0.99]
tensor_plan: {head: colwise}
"""
FLAGS = [
    *("--data", "a.txt", "b.txt", "--lr", "2e-5", "--batch-size", "4", "--prompt", "no", "--pack", "--epochs", "2"),
    *("--recompute", "0.5", "--host-copy", "--keep-gathered", "1GB", "--columns", "text=body"),
    *("--optimizer-args", "betas=[0.9, 0.99]", "--tensor-plan", '{"head": "colwise"}'),
]


@pytest.mark.parametrize("text", [FILE, FILE.replace("\n", "\r\n").encode("utf-16"), FILE.encode("utf-8-sig")])
def test_a_file_means_what_its_flags_mean(parsed, text):
    assert parsed(text) == parsed(None, *FLAGS)


def test_flags_override_the_file(parsed):
    given = parsed(FILE, "--data", "c.txt", "--no-pack", "--steps", "3")
    assert (given["data"], given["pack"], given["steps"], given.get("epochs")) == (["c.txt"], False, 3, None)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("lr: 1\nbatch_sise: 4", "line 2: there is no setting 'batch_sise'. Did you mean batch_size?"),
        ("learning_rate: 1", "Did you mean lr?"),
        ("lr: 1\nlr: 2", "line 2: lr is set twice"),
        ("steps: many", "line 1: --steps: invalid int value"),
        ("stage: 4", "line 1: --stage: 4 is not one of"),
        ("pack: maybe", "pack must be true or false"),
        ("lr: [1, 2]", "lr takes one value"),
        ("data:\n  - path: a.txt", "nested more deeply"),
        ("data: &a [*a]", "nested more deeply"),
        ("lr: 1\n\tsteps: 2", "line 2 is not YAML"),
        ("# nothing", "holds no settings"),
    ],
)
def test_a_bad_file_is_refused_with_its_line(parsed, text, message):
    assert message in parsed(text)


def test_every_fault_of_another_programs_file_is_named_at_once(parsed):
    lines = parsed("base_model: a\ndatasets:\n  - path: b\nload_in_4bit: true\nstage: sft\nstrict: false").splitlines()
    expected = "mean model?", "mean data?", "mean base_precision?", "3. See naught train --help.", "'strict'."
    assert [line.endswith(end) for line, end in zip(lines, expected, strict=False)] == [True] * 5


def test_a_tilde_is_the_home_folder_as_in_a_shell(parsed, monkeypatch):
    monkeypatch.setenv("HOME", "/home/me")
    given = parsed("model: ~/base\ndata: [~/a.txt]\noffload_folder: ~/nvme\nprompt: ~/b")
    assert given == {
        "model": "/home/me/base",
        "data": ["/home/me/a.txt"],
        "offload_folder": "/home/me/nvme",
        "prompt": "~/b",
    }


def test_the_file_of_a_run_repeats_it(parsed, tmp_path):
    more = {"prompt": "-no: 1", "pack": True, "lr": 1e-5, "units": ["MLP"], "recompute": True, "keep_gathered": "1MB"}
    given = tiny(tmp_path, **more, offload_optimizer="none", optimizer_args=["betas=0.8,0.9"])
    first = prepare(parsed(None, *as_arguments(given)))
    again = prepare(parsed((tmp_path / "run/run.yaml").read_text(), "--output", first.output))
    assert again == first


def test_a_file_of_the_users_is_never_replaced(tmp_path):
    (tmp_path / "run.yaml").write_text("lr: 1\n")
    prepare(tiny(tmp_path, output=str(tmp_path)))
    assert (tmp_path / "run.yaml").read_text() == "lr: 1\n"


@pytest.mark.parametrize("recipe", RECIPES, ids=lambda path: path.name)
def test_a_recipe_is_valid(parsed, recipe):
    options = Options.of(parsed(recipe.read_text()))
    assert options.model and options.config()
