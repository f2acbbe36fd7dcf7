"""A program written against a release keeps working, and the files that it wrote still open.

tests/scripts/record_release.py made each folder tests/data/release-* with that release's code. Never edit one.
"""

import json
import shutil

import pytest
import train_cases
from release_cases import RELEASES, command_flags, incompatibilities, parameters_of, resolve, trainer_losses
from trainer_cases import alone, without_unpickling

from naught.config import CHOICES

every_release = pytest.mark.parametrize("release", RELEASES, ids=lambda folder: folder.name)


def recorded(release, name):
    return json.loads((release / f"{name}.json").read_text())


def test_a_release_is_on_record():
    assert "naught:shard" in recorded(RELEASES[0], "names")


@every_release
def test_every_public_name_is_there_and_takes_the_same_calls(release):
    broken = []
    for path, old in recorded(release, "names").items():
        try:
            value = resolve(path)
        except (AttributeError, ImportError) as error:
            broken.append(f"{path}: {error}")
        else:
            new = parameters_of(value, inherited=True) or []  # an override may have given way to the library's method
            broken += [f"{path}: {each}" for each in incompatibilities(old, new)] if old else []
    assert not broken, "\n".join(broken)


@pytest.mark.parametrize(
    ("new", "compatible"),
    [
        ("a b=1 * c=2 **more", True),
        ("a b=1 c=2 d=3 **others", True),
        ("b a=1 * c=2 **more", False),
        ("a * b=1 c=2 **more", False),
        ("a b=0 * c=2 **more", False),
        ("a b * c=2 **more", False),
        ("a b=1 **more", False),
        ("a b=1 * c=2 d **more", False),
        ("a b=1 * c=2", False),
    ],
)
def test_a_signature_may_only_grow(new, compatible):
    assert (not list(incompatibilities(["a", "b=1", "*", "c=2", "**more"], new.split()))) == compatible


@every_release
def test_every_field_of_config_takes_its_values(release):
    for name, values in recorded(release, "choices").items():
        assert set(values) <= set(CHOICES[name]), name


@every_release
def test_every_command_takes_its_flags(release):
    before, now = recorded(release, "flags"), command_flags()
    assert not before.keys() - now.keys()
    for flag, (count, required, choices) in before.items():
        assert now[flag][0] == count and now[flag][1] <= required, flag
        assert now[flag][2] is None or (choices is not None and set(choices) <= set(now[flag][2])), flag
    commands = {flag.rpartition(" ")[0] for flag in before}
    assert not [flag for flag in now.keys() - before.keys() if now[flag][1] and flag.rpartition(" ")[0] in commands]


@every_release
def test_its_run_folder_resumes_with_the_losses_that_it_went_on_to(release, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(release / "run", "run")
    job = train_cases.prepare(given := {"output": "run", "resume": True, "ranks": 1})
    assert job.resumed == 3 and len(train_cases.metrics(given)) == 3
    train_cases.run_job(job)
    for name in "loss", "grad_norm", "lr", "held_out_loss":
        expected = train_cases.metrics({"output": release / "run"}, name)
        assert expected and train_cases.metrics(given, name) == pytest.approx(expected, rel=1e-5)


@every_release
def test_its_trainer_checkpoint_resumes_with_the_losses_that_it_went_on_to(release, tmp_path):
    with without_unpickling():
        losses = alone(trainer_losses, tmp_path, release / "trainer/checkpoint-3")
    assert not (tmp_path / "checkpoint-3").exists()  # it did not start over
    assert losses == pytest.approx(recorded(release, "trainer-losses"), rel=1e-5)
