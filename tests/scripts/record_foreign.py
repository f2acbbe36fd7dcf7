"""Writes tests/data/foreign: checkpoints by DeepSpeed and FSDP2 themselves, each with the peer's next five losses.

    export PYTHONPATH=tests:tests/cases:tools
    torchrun --standalone --nproc-per-node 2 tests/scripts/record_foreign.py [NAME ...]

It needs DeepSpeed, which `make deepspeed` installs. naught takes no part.
"""

import json
import os
import shutil
import sys
from pathlib import Path

os.environ.update(DS_ACCELERATOR="cpu", LOCAL_SIZE="2")

import deepspeed  # before the harness, which would hide it
import foreign_cases as cases
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict
from torch.distributed.fsdp import fully_shard


def mean(losses):
    dist.all_reduce(total := torch.tensor(losses, dtype=torch.float64))
    return (total / 2).tolist()


def with_deepspeed(name):
    engine = cases.engine_of(deepspeed, name, seed=0)
    cases.engine_steps(engine, cases.BEFORE)
    engine.save_checkpoint(name, client_state={"note": "kept", "seen": torch.arange(3)})
    probe, read = engine.module.blocks[1].down.weight, deepspeed.utils
    record = {}
    if name != "zero0":
        record["master"] = read.safe_get_full_fp32_param(probe).flatten().tolist()
        record["exp_avg_sq"] = read.safe_get_full_optimizer_state(probe, "exp_avg_sq").flatten().tolist()
    record["losses"] = mean(cases.engine_steps(engine, cases.AFTER))
    engine.destroy()
    return record


def with_fsdp(name):
    model = cases.model_of(0)
    for module in *model.blocks, model:
        fully_shard(module)
    scheduler = cases.scheduler_of(optimizer := cases.optimizer_of(model))
    cases.plain_steps(model, optimizer, scheduler, range(cases.BEFORE))
    flat = name == "fsdp2-flat"
    weights, states = get_state_dict(model, optimizer, options=StateDictOptions(flatten_optimizer_state_dict=flat))
    rest = {"scheduler": scheduler.state_dict(), "step": cases.BEFORE}
    state = weights | {"optimizer": states} if flat else {"app": {"model": weights, "optim": states}}
    dcp.save(state | rest, checkpoint_id=name)
    steps = range(cases.BEFORE, cases.BEFORE + cases.AFTER)
    return {"losses": mean(cases.plain_steps(model, optimizer, scheduler, steps))}


def with_trainer(name):
    import transformers
    from accelerate import DistributedType, PartialState
    from accelerate.state import AcceleratorState
    from transformers.integrations.deepspeed import unset_hf_deepspeed_config

    # accelerate starts DeepSpeed only where it finds an accelerator.
    PartialState._prepare_backend = lambda *_: ("gloo", DistributedType.MULTI_CPU)
    trainer = cases.trainer_of(transformers, name, name, seed=0)
    trainer.train()
    assert isinstance(trainer.model_wrapped, deepspeed.DeepSpeedEngine)
    dist.barrier()
    for folder in Path(name).glob("checkpoint-*") if dist.get_rank() == 0 else ():
        if folder.name != f"checkpoint-{cases.BEFORE}":
            shutil.rmtree(folder)
    AcceleratorState._reset_state(reset_partial_state=True)
    unset_hf_deepspeed_config()
    return {"losses": cases.logged(trainer)}


WRITERS = {
    **dict.fromkeys(["fsdp2", "fsdp2-flat"], with_fsdp),
    **dict.fromkeys(cases.DEEPSPEED, with_deepspeed),
    **dict.fromkeys(cases.TRAINERS, with_trainer),
}
UNUSED = ["*.py", "*.md", "training_args.bin", "*.safetensors", "*config.json"]

if __name__ == "__main__":
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # or it would be compiled first
    deepspeed.get_accelerator().is_fp16_supported = lambda: True  # it asks for instructions that only add speed
    deepspeed.init_distributed("gloo")
    cases.DATA.mkdir(exist_ok=True)
    os.chdir(cases.DATA)  # so that no file records this machine's paths
    for name in sys.argv[1:] or WRITERS:
        if dist.get_rank() == 0:
            shutil.rmtree(name, ignore_errors=True)
        dist.barrier()
        record = WRITERS[name](name) | {"deepspeed": deepspeed.__version__, "torch": str(torch.__version__)}
        dist.barrier()
        if dist.get_rank() == 0:
            for path in [path for pattern in UNUSED for path in Path(name).rglob(pattern)]:
                path.unlink()
            Path(f"{name}.json").write_text(json.dumps(record) + "\n")
