"""Small corners: empty parameters, scripted blocks, models without parameters, and optimizers that are replaced."""

import gc
import os

import pytest
import torch
from harness.models import Stack, adamw, regression, sgd
from harness.oracle import draw
from torch import nn

import naught
from naught.engine.lookup import engine_of
from naught.integrations.stepwise import retire_optimizers


@pytest.mark.parametrize("stage", [0, 3])
def test_an_empty_parameter_does_not_disturb_a_whole_tensor_optimizer(ranks, stage):
    def build():
        model = Stack(depth=1)
        model.last.empty = nn.Parameter(torch.empty(0, 3))
        return model

    def loss(model, *arguments):
        return regression(model, *arguments) + model.last.empty.sum()

    ranks(2).trains_like_one_process(build, sgd, loss, steps=2, stage=stage, elementwise=False)


@pytest.mark.filterwarnings("ignore:.*torch.jit.script.*")
@pytest.mark.parametrize("recompute", [False, True])
def test_scripted_blocks_train_like_one_process(ranks, recompute):
    def build():
        model = Stack(depth=2)
        model.blocks = nn.ModuleList(map(torch.jit.script, model.blocks))
        return model

    ranks(2).trains_like_one_process(build, sgd, regression, recompute=recompute)


def test_a_model_without_parameters_beside_a_sharded_one_can_be_converted():
    norm = nn.BatchNorm1d(3, affine=False)
    naught.shard([Stack(), norm])
    assert norm.to(torch.float64).running_mean.dtype is torch.float64


def test_a_retired_optimizer_gives_its_disk_space_back(tmp_path):
    model, blocks = Stack(depth=2, width=128), []
    engine = engine_of(naught.shard(model, offload_optimizer="disk", offload_folder=tmp_path)[0])
    for _ in range(3):
        engine.add_optimizer(optimizer := adamw(model))
        regression(model, draw(0, 0)).backward()
        optimizer.step()
        blocks.append(os.fstat(engine.states.stores.optimizer._file.fileno()).st_blocks)
        retire_optimizers(model)
        gc.collect()
    assert blocks[2] < 1.1 * blocks[0]
