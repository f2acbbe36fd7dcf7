"""The stored form: boxes in global coordinates, and the checkpoint of version 1 that every release must open."""

import itertools
import math
import random
import struct
import zlib
from collections import Counter, OrderedDict, deque
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import naught
from naught.checkpoint import export_checkpoint, inspect
from naught.checkpoint.format import boxes, checksum, files
from naught.checkpoint.format.boxes import GlobalPlacement
from naught.checkpoint.format.reader import CheckpointReader
from naught.checkpoint.state import shards
from naught.layout import Span


def some_span(chance, size):
    start = chance.randrange(size)
    return Span(start, chance.randint(start + 1, size))


def test_ranges_boxes_slabs_and_runs_name_the_same_elements_in_the_same_order():
    chance = random.Random(0)
    for _ in range(300):
        shape = [chance.randint(1, 5) for _ in range(chance.randint(0, 4))]
        numbers = torch.arange(math.prod(shape)).view(shape)

        def elements(*parts, numbers=numbers):
            return [
                n for box in parts for n in numbers[boxes.within(box, boxes.full(numbers.shape))].flatten().tolist()
            ]

        span = some_span(chance, numbers.numel())
        cover = list(boxes.boxes_of(span, shape))
        assert elements(*cover) == list(range(*span)) and len(cover) <= max(1, 2 * len(shape) - 1)
        box, most = tuple(some_span(chance, size) for size in shape), chance.randint(1, 30)
        slabs = list(boxes.slabs(box, shape, most))
        assert elements(*slabs) == elements(box) == [n for run in boxes.runs(box, shape) for n in range(*run)]
        assert all(boxes.hull(slab, shape).size <= most for slab in slabs)


def test_any_box_is_read_from_whatever_pieces_the_ranks_wrote(ranks, tmp_path, monkeypatch):
    weights = [torch.randn(shape) for shape in [(5, 3, 4, 2), (31,), (2, 45), (), (17, 1, 3)]]

    def save(rank):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(shards, "CHUNK", 7)
            naught.save(tmp_path, naught.shard(nn.ParameterList(weights))[0])

    ranks(3).run(save)
    checkpoint, chance = CheckpointReader(tmp_path), random.Random(0)
    checkpoint.verify()
    assert len(checkpoint.tensors["model/0/0"].pieces) > 2
    for _ in range(200):
        index = chance.randrange(len(weights))
        box = tuple(some_span(chance, size) for size in weights[index].shape)
        monkeypatch.setattr(files, "CHUNK", chance.choice([1, 5, 1000]))
        expected = weights[index][boxes.within(box, boxes.full(weights[index].shape))]
        assert torch.equal(checkpoint.tensor(f"model/0/{index}", box), expected)
    for path in checkpoint.paths:
        assert load_file(path), "the safetensors library reads each file"


def checksums_of(data, block=2 * checksum.MATRIX, cuts=()):
    checksums = checksum.Checksums(block)
    for start, stop in itertools.pairwise([0, *sorted(cuts), len(data)]):
        checksums.add(memoryview(data)[start:stop])
    return checksums.finish()


def test_checksums_are_what_the_docs_define_however_the_stream_is_cut():
    chance, row = random.Random(0), 509 * 8
    data, expected = chance.randbytes(3 * 128 * row + 5003), []
    for block in (data[: 256 * row], data[256 * row :]):
        words = [word for (word,) in struct.iter_unpack("<Q", block + bytes(-len(block) % row))]
        rows, sums = [words[at : at + 509] for at in range(0, len(words), 509)], []
        for matrix in (rows[at : at + 128] for at in range(0, len(rows), 128)):
            sums += [sum(line) % 2**64 for line in [*matrix, *zip(*matrix, strict=True)]]
        expected.append(zlib.crc32(struct.pack(f"<{len(sums)}Q", *sums)))
    for count in 0, 1, 3, 40:
        assert checksums_of(data, cuts=[chance.randrange(len(data)) for _ in range(count)]) == expected


def test_checksums_notice_the_changes_that_a_plain_sum_would_miss():
    words = np.random.default_rng(0).integers(2**64, size=200 * 509, dtype=np.uint64)
    good = checksums_of(words.tobytes())
    for other in 1, 512, 509, 510, 128 * 509:  # in one row, a sector on, in one column, in neither, a matrix on
        swapped, signs, sectors = words.copy(), words.copy(), words.copy()
        swapped[[0, other]] = words[[other, 0]]
        signs[[0, other]] ^= np.uint64(2**63)
        sectors[: other + 512] = np.roll(words[: other + 512], 512)
        assert all(checksums_of(changed.tobytes()) != good for changed in (swapped, signs, sectors))


def fused_columns(part, parts):
    """A matrix of 5 rows and 3 x 4 columns, such as a fused qkv, of which a rank has some columns of each third."""
    width = 4 // parts
    columns = [(Span(0, width).shifted(i * width), Span(0, width).shifted(4 * i + part * width)) for i in range(3)]
    return GlobalPlacement((5, 12), (5, 3 * width), tuple(((Span(0, 5), a), (Span(0, 5), b)) for a, b in columns))


def test_a_parameter_that_is_several_blocks_of_the_global_one_is_written_and_read_in_place(ranks, tmp_path):
    matrix = torch.randn(5, 12)
    naught.save(tmp_path, nn.ParameterList([matrix]))

    def run(rank, part):
        model, _ = naught.shard(nn.ParameterList([torch.zeros(5, 6)]), transport="collective")
        info, written = naught.zero.guard.find_info(model[0]), torch.zeros(5, 12)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(shards, "placement_of", lambda info: fused_columns(part, 2))
            patch.setattr(shards, "CHUNK", 7)
            shards.fill_share(CheckpointReader(tmp_path), "model/0/0", info, shards.weights_of(info))
            for piece in shards.pieces_of_share("key", info, shards.weights_of(info)):
                for box, values in piece.chunks():
                    written[boxes.within(box, boxes.full((5, 12)))] += values
        return naught.full_state_dict(model)["0"], written

    results = [ranks(2).run(run, part) for part in range(2)]
    for part, ((local, _), _) in enumerate(results):
        assert torch.equal(local, matrix.view(5, 3, 2, 2)[:, :, part].reshape(5, 6))
    assert torch.equal(sum(written for group in results for _, written in group), matrix)


VERSION_1 = Path(__file__).parents[1] / "data/checkpoint-v1"
EXTRA = {
    "step": 2,
    "plain": [None, True, 2**70, -0.5, float("inf"), "é", b"\0", 1j, range(3), (1, {2}, frozenset([3])), deque([4], 5)],
    "mappings": [Counter({30: 1}), OrderedDict(a=1)],
    "numpy": [np.float32(0.25), np.arange(4).reshape(2, 2)],
    "torch": [torch.Size([2]), torch.bfloat16, torch.device("cpu"), torch.arange(3), torch.eye(2).to_sparse()],
    "complex": torch.ones(1, dtype=torch.complex128),
}


def versioned():
    """The model of the kept checkpoints: a tie, a frozen parameter, buffers, two groups, and no random number."""
    model = nn.Sequential(nn.Linear(3, 7), nn.BatchNorm1d(7), nn.Linear(3, 7))
    model[2].weight = model[0].weight
    model[2].bias.requires_grad_(False)
    with torch.no_grad():
        for index, tensor in enumerate([*model.parameters(), model[1].running_mean]):
            tensor.copy_(torch.arange(tensor.numel()).view_as(tensor) / 8 + index)
    groups = [{"params": model[0].parameters()}, {"params": model[1].parameters(), "lr": 0.25}]
    return model, torch.optim.Adam(groups, lr=0.125, eps=1)


def versioned_step(model, optimizer, backward):
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    backward(sum((each.flatten() * torch.arange(each.numel())).sum() for each in trained))
    optimizer.step()
    optimizer.zero_grad()


def write_versioned(rank, folder):
    """How the kept checkpoint was made, on two ranks. A new format version adds its own; none is ever rewritten."""
    model, optimizer = naught.shard(*versioned(), stage=3, precision="fp16", loss_scale=naught.LossScale(initial=4))
    for _ in range(2):
        versioned_step(model, optimizer, partial(naught.backward, model))
    model[1].running_var += rank
    torch.manual_seed(rank)
    naught.save(folder, model, optimizer, EXTRA)


def test_the_kept_checkpoint_of_version_1_resumes_exports_and_is_inspected(ranks, tmp_path):
    def resume(rank):
        model, optimizer = naught.shard(*versioned(), stage=1, precision="fp16")
        naught.load(VERSION_1, model, optimizer)
        assert torch.equal(torch.rand(3), torch.rand(3, generator=torch.Generator().manual_seed(rank)))
        assert (model[1].running_var == 1 + rank).all()
        versioned_step(model, optimizer, partial(naught.backward, model))  # it overflows unless the scale came back
        return naught.full_state_dict(model)

    oracle, theirs = versioned()
    for _ in range(2):
        versioned_step(oracle, theirs, torch.Tensor.backward)
    model, optimizer = versioned()
    assert repr(naught.load(VERSION_1, model, optimizer)) == repr(EXTRA)
    torch.testing.assert_close(model.state_dict(), oracle.state_dict())
    torch.testing.assert_close(optimizer.state_dict()["state"], theirs.state_dict()["state"])
    export_checkpoint(VERSION_1, tmp_path)
    torch.testing.assert_close(load_file(tmp_path / "model.safetensors"), oracle.state_dict())
    summary = inspect(VERSION_1)
    assert (summary.version, summary.step, summary.layout["ranks"], summary.loss_scale) == (1, 2, 2, 4)
    versioned_step(oracle, theirs, torch.Tensor.backward)
    for weights in ranks(2).run(resume):
        torch.testing.assert_close(weights, oracle.state_dict())
