"""A checkpoint that is being read stays whole, whatever another job saves to its folder."""

import copy

import pytest
import torch

import naught
from naught.checkpoint.format import manifest
from naught.checkpoint.format.reader import CheckpointReader


@pytest.mark.parametrize(
    ("owner", "name", "gets"), [(manifest, "read", 1), (CheckpointReader, "verify", 0), (CheckpointReader, "fill", 0)]
)
def test_a_load_gets_one_whole_checkpoint_when_a_save_comes_between(tmp_path, monkeypatch, owner, name, gets):
    saved = [torch.nn.Linear(3, 3) for _ in range(2)]
    naught.save(tmp_path, saved[0])
    original, model = getattr(owner, name), copy.deepcopy(saved[0]).to_empty(device="cpu")

    def then_save(*args):
        result = original(*args)
        monkeypatch.undo()
        naught.save(tmp_path, saved[1])
        return result

    monkeypatch.setattr(owner, name, then_save)
    naught.load(tmp_path, model)
    torch.testing.assert_close(model.state_dict(), saved[gets].state_dict(), rtol=0, atol=0)
    naught.save(tmp_path, model)
    assert len([path for path in tmp_path.iterdir() if path.is_dir()]) == 1
