"""`naught.save(frozen=False)`: a checkpoint without the weights that were never trained."""

import harness
import pytest
import torch
from harness import every_device
from harness.models import Stack, regression, sgd
from harness.oracle import draw

import naught
from naught.checkpoint.export.writer import export_checkpoint
from naught.checkpoint.summary import inspect

SPLIT = {"tensor_parallel": 2, "tensor_plan": {"first": "colwise_gather_output", "last": "rowwise_split_input"}}


def built(fields, change=lambda model: None):
    """Only the norms train. The optimizer has the frozen parameters too."""
    torch.manual_seed(0)
    model = Stack(depth=2)
    for name, parameter in model.named_parameters():
        parameter.requires_grad_("norm" in name)
    with torch.no_grad():
        change(model)
    optimizer = sgd(model)
    return (model, optimizer) if fields is None else naught.shard(model, optimizer, device=harness.device(), **fields)


def step(model, optimizer):
    regression(model, draw(0, 0)).backward()
    optimizer.step()
    optimizer.zero_grad()


def save(rank, folder, fields):
    model, optimizer = built(fields)
    step(model, optimizer)
    naught.save(folder, model, optimizer, frozen=False)
    step(model, optimizer)
    weights = naught.full_state_dict(model)
    naught.close(model)
    return weights


@every_device
@pytest.mark.parametrize("fields", [{"stage": 3}, {"stage": 0}, SPLIT], ids=["stage 3", "stage 0", "split"])
def test_it_holds_only_what_trains_and_resumes_under_another_layout(ranks, tmp_path, fields):
    expected = ranks(2).run(save, tmp_path, fields)[0]
    summary = inspect(tmp_path)
    assert {each.name.split(".")[2] for each in summary.tensors} == {"norm"} and "12 frozen tensors" in str(summary)
    model, optimizer = built(None)
    naught.load(tmp_path, model, optimizer)
    step(model, optimizer)
    torch.testing.assert_close(model.state_dict(), expected)
    with pytest.raises(naught.CheckpointError, match="lacks the frozen weights"):
        export_checkpoint(tmp_path, tmp_path / "model")


@pytest.mark.parametrize(
    ("change", "fields", "problem"),
    [
        (lambda model: None, {"precision": "bf16"}, None),
        (lambda model: None, {"pipeline_parallel": 2}, None),
        (lambda model: model.last.bias.mul_(1 + 2**-22), {}, "the values of last.bias differ"),
        (lambda model: model.first.weight.copy_(model.first.weight.flip(1)), {}, "the values of first.weight differ"),
        (lambda model: model.first.weight[2, 3].neg_(), {"precision": "bf16"}, "the values of first.weight differ"),
        (lambda model: setattr(model.last, "bias", None), {}, "the model lacks last.bias"),
    ],
)
def test_another_base_is_refused_by_name_and_nothing_changes(ranks, tmp_path, change, fields, problem):
    def load(rank):
        model, optimizer = built(fields, change)
        if problem is None:
            naught.load(tmp_path, model, optimizer)
        else:
            with pytest.raises(naught.CheckpointError, match=f"another base: {problem}"):
                naught.load(tmp_path, model, optimizer)
        norm = naught.full_state_dict(model)["blocks.0.norm.bias"]
        naught.close(model)
        return bool(norm.any())

    ranks(1).run(save, tmp_path, {})
    assert ranks(2).run(load) == [problem is None] * 2
