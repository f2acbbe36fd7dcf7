"""The mesh's arithmetic, and an engine whose parameters lie on different pipeline ranks."""

import itertools
import math
import random
from unittest import mock

import pytest
import torch
from harness import every_stage
from harness.models import adamw
from torch import nn

import naught
from naught.engine.lookup import engine_of
from naught.layout import Span
from naught.mesh import Mesh, Placement, Split
from naught.pipeline import entry
from naught.zero.flat import ParamInfo, tp_shard_of

MESHES = [Mesh(*sizes) for sizes in itertools.product([1, 2, 3, 4], repeat=3)]


def test_every_rank_has_one_position_and_one_group_on_each_axis():
    for mesh in MESHES:
        assert [mesh.rank(mesh.position(rank)) for rank in range(mesh.size)] == list(range(mesh.size))
        for axis in "data", "pipeline", "tensor":
            assert sorted(itertools.chain(*mesh.groups(axis))) == list(range(mesh.size))
            for group in mesh.groups(axis):
                assert group == sorted(group)
                assert [getattr(mesh.position(rank), axis) for rank in group] == list(range(getattr(mesh, axis)))
                assert len({mesh.position(rank)._replace(**{axis: 0}) for rank in group}) == 1


def test_tensor_ranks_are_adjacent():
    for mesh in MESHES:
        assert all(group[-1] - group[0] == mesh.tensor - 1 for group in mesh.groups("tensor"))


def test_one_copy_of_every_parameter_counts():
    for mesh in MESHES:
        for homes, split in itertools.product([(0,), (mesh.pipeline - 1,), tuple(range(mesh.pipeline))], [False, True]):
            cut = Split((8, 8), 0, mesh.tensor) if split else None
            counting = sum(Placement(mesh, mesh.position(rank), homes, cut).counts for rank in range(mesh.size))
            assert counting == mesh.data * (mesh.tensor if split else 1)


def test_pieces_cover_a_tensor_and_any_span_finds_its_share():
    draw = random.Random(0)
    for _ in range(200):
        ranks, sections, shape = draw.randint(1, 4), draw.randint(1, 3), [draw.randint(1, 4) for _ in range(3)]
        dim = draw.randrange(3)
        shape[dim] = sections * draw.randint(ranks, 9)
        whole = torch.arange(math.prod(shape)).view(shape)
        splits = [Split(tuple(shape), dim, ranks, rank, sections) for rank in range(ranks)]
        pieces = [tp_shard_of(whole, split) for split in splits]
        assert torch.equal(torch.cat([each.flatten() for each in pieces]).sort().values, whole.flatten())
        for split, piece in zip(splits, pieces, strict=True):
            assert piece.shape == split.tp_shard_shape and piece.numel() <= split.room
            info = ParamInfo(
                "", None, piece.shape, None, None, Span(0, piece.numel()), Placement(None, None, (0,), split)
            )
            span = Span(*sorted(draw.sample(range(whole.numel() + 1), 2)))
            where, values = info.share(span, whole.flatten()[span.start : span.stop])
            assert values.tolist() == [index for index in piece.flatten().tolist() if span.start <= index < span.stop]
            assert torch.equal(piece.flatten()[where.start : where.stop], values)


def test_a_mesh_that_does_not_fit_the_job_is_refused():
    with pytest.raises(naught.ConfigError, match=r"need 4 ranks or a multiple of that, but the job has 6"):
        Mesh.of(6, 2, 2)


@pytest.mark.parametrize("value", [0, 1.5, True, "2"])
def test_a_degree_is_a_whole_number(value):
    with pytest.raises(naught.ConfigError, match="tensor_parallel must be a whole number"):
        naught.Config(tensor_parallel=value)


def test_data_parallelism_alone_makes_no_other_group(ranks):
    def look(rank):
        model, _ = naught.shard(nn.Linear(3, 3), transport="collective")
        groups = engine_of(model).groups
        naught.close(model)
        return groups.world is groups, groups.tensor.control.group, groups.pipeline.control.group

    assert ranks(2).run(look) == [(True, None, None)] * 2


def two_towers():
    """Towers that share their first weight, and whose losses add up: each can run on a pipeline rank of its own."""
    torch.manual_seed(0)
    model = nn.ModuleList(nn.Sequential(nn.Linear(7, 5), nn.BatchNorm1d(5), nn.Linear(5, 3)) for _ in range(2))
    model[1][0].weight = model[0][0].weight
    return model


def shard_towers(model, optimizer, **fields):
    def arrange(order):
        for home, tower in enumerate(model):
            for each in *tower.parameters(), *tower.modules():
                order.homes[id(each)] = (*order.homes.get(id(each), ()), home)

    with mock.patch.object(entry, "arrange", arrange):
        naught.shard(model, optimizer, pipeline_parallel=2, **fields)


def tower_loss(tower, data_rank, step):
    return tower(torch.randn(4, 7, generator=torch.Generator().manual_seed(10 * step + data_rank))).sin().sum()


@pytest.mark.halved
@every_stage
def test_parameters_on_other_pipeline_ranks_train_and_read_like_one_process(ranks, stage):
    def train(rank):
        model, oracle = two_towers(), two_towers()
        optimizer, plain = adamw(model), adamw(oracle)
        shard_towers(model, optimizer, stage=stage, transport="collective")
        assert naught.data_size(model) == 2
        for step in range(2):
            for micro in range(2):  # gradients are settled in between, and must not count twice for it
                tower_loss(model[rank // 2], naught.data_rank(model), step + micro).backward()
                sum(tower_loss(tower, data, step + micro) / 2 for tower in oracle for data in (1, 0)).backward()
                norm = nn.utils.clip_grad_norm_(oracle.parameters(), 0.5)
                torch.testing.assert_close(naught.clip_grad_norm_(model, 0.5), norm)
            for mine, theirs in zip(model.parameters(), oracle.parameters(), strict=True):
                torch.testing.assert_close(naught.full_grad(mine), theirs.grad)
            for each in optimizer, plain:
                each.step()
                each.zero_grad()
        state = naught.full_state_dict(model)
        torch.testing.assert_close(
            {name: state[name] for name, _ in oracle.named_parameters()}, dict(oracle.named_parameters())
        )
        assert state["1.1.num_batches_tracked"] == state["0.1.num_batches_tracked"] == 4
        with pytest.raises(naught.UsageError, match="on another pipeline rank"):
            model[1 - rank // 2][2].weight.sum()
        model.load_state_dict(two_towers().state_dict())
        with naught.gathered(model), torch.no_grad():
            torch.testing.assert_close(model.state_dict(), two_towers().state_dict())
            if rank == 1:
                model[1][2].bias.fill_(3)
        assert naught.full_state_dict(model)["1.2.bias"].tolist() == [3, 3, 3]
        naught.close(model)

    ranks(4).run(train, backend="late" if stage % 2 else None)


def test_ranks_of_different_shard_groups_in_different_calls_all_say_so(ranks):
    def disagree(rank):
        model = two_towers()
        shard_towers(model, None)
        with pytest.raises(
            naught.RankError, match=r"ranks 0, 1, 2 in naught.clip_grad_norm_.*rank 3 in naught.full_st"
        ):
            naught.full_state_dict(model) if rank == 3 else naught.clip_grad_norm_(model, 1.0)
        naught.close(model)

    ranks(4).run(disagree)
