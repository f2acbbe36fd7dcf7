"""The checks that train: a small GPT on all ranks against plain PyTorch, and a checkpoint of it."""

from __future__ import annotations

import contextlib
import math
import os
import shutil
import uuid
from collections.abc import Iterator
from typing import Any

import torch
from torch.nn import functional

import naught
from naught.doctor.context import Context
from naught.doctor.findings import Finding
from naught.engine.lookup import engine_of
from naught.errors import CheckpointError
from naught.train.models.gpt import GPT, VOCABULARY

TOLERANCE = 1e-5  # The steps move weights by a thousand times as much.
_STEPS, _TOKENS, _CLIP = 2, 16, 1.0


def _fresh(context: Context) -> tuple[GPT, torch.optim.Optimizer]:
    torch.manual_seed(0)
    model = GPT(layers=2, width=32).to(context.device)
    return model, torch.optim.SGD(model.parameters(), lr=0.3, momentum=0.9)  # Adam would hide a wrong scale.


def _train(model: GPT, optimizer: torch.optim.Optimizer, context: Context, sharded: bool) -> None:
    """Each rank has a row of the batch, and the plain process has all."""
    for step in range(_STEPS):
        batch = torch.randint(VOCABULARY, (context.groups.size, _TOKENS), generator=torch.Generator().manual_seed(step))
        rows = (batch[context.groups.rank, None] if sharded else batch).to(context.device)
        functional.cross_entropy(model(rows[:, :-1]).flatten(0, 1), rows[:, 1:].flatten()).backward()
        if sharded:
            naught.clip_grad_norm_(model, _CLIP)
        else:
            torch.nn.utils.clip_grad_norm_(model.parameters(), _CLIP)
        optimizer.step()
        optimizer.zero_grad()


@contextlib.contextmanager
def _sharded(context: Context, **fields: Any) -> Iterator[tuple[GPT, torch.optim.Optimizer]]:
    model, optimizer = naught.shard(*_fresh(context), device=context.device, timeout=context.timeout, **fields)
    yield model, optimizer
    naught.close(model)


def _distance(model: GPT, expected: dict[str, torch.Tensor], context: Context) -> float:
    """The largest difference in any weight on any rank."""
    weights = naught.full_state_dict(model)
    gaps = torch.stack([(weights[name] - value.cpu()).abs().max() for name, value in expected.items()])
    return max(context.groups.control.all_gather_object(gaps.nan_to_num(math.inf, math.inf).max().item()))


def training(context: Context) -> Iterator[Finding]:
    oracle, plain_optimizer = _fresh(context)
    _train(oracle, plain_optimizer, context, sharded=False)
    used = ""
    for transport in ("auto", "collective"):
        if used.endswith("collective"):
            break
        distances = {}
        for stage in 1, 2, 3:
            with _sharded(context, stage=stage, transport=transport) as (model, optimizer):
                _train(model, optimizer, context, sharded=True)
                distances[stage] = _distance(model, oracle.state_dict(), context)
                used = engine_of(model).comms.shard.transport.name
        if wrong := [f"by {gap:.2g} at stage {stage}" for stage, gap in distances.items() if gap > TOLERANCE]:
            yield Finding("FAILED", f"On the {used} transport, weights differ from plain PyTorch {', '.join(wrong)}.")
        else:
            gap = max(distances.values())
            yield Finding("ok", f"stages 1 to 3 on the {used} transport match plain PyTorch, to {gap:.1g}")
        if (
            transport == "auto"
            and "shared" not in used
            and context.device.type == "cpu"
            and len(context.local_ranks) > 1
        ):
            yield Finding("warning", "The ranks of a host do not share memory, which would be faster.")


def checkpoint(context: Context) -> Iterator[Finding]:
    control = context.groups.control
    if not all(control.all_gather_object(context.folder.is_dir() and os.access(context.folder, os.W_OK))):
        yield Finding("FAILED", f"Not every rank can write to {context.folder}. Choose another --folder.")
        return
    folder = context.folder / control.all_gather_object(f".naught-doctor-{uuid.uuid4().hex}")[0]
    with _sharded(context) as (model, optimizer):
        saved = naught.full_state_dict(model)
        try:
            naught.save(folder, model, optimizer)
            _train(model, optimizer, context, sharded=True)
            naught.load(folder, model, optimizer)
        except CheckpointError as error:
            finding = Finding("FAILED", control.all_gather_object(str(error))[0])
        else:
            finding = Finding("ok", f"all ranks saved one in {context.folder}, and loaded it")
            if _distance(model, saved, context):
                finding = Finding("FAILED", f"A checkpoint in {context.folder} came back altered.")
        finally:
            if control.rank == 0:
                shutil.rmtree(folder, ignore_errors=True)
    yield finding
