"""The runs in tests/data/foreign: the peers write them with this code, and the tests go on from them with it."""

from pathlib import Path

import torch
import torch.distributed as dist
from harness import on_device
from harness.models import VOCABULARY, Block, llama
from torch import nn

DATA = Path(__file__).parents[1] / "data/foreign"
BEFORE, AFTER = 3, 5  # steps before the checkpoint, and after it
ROWS = 6  # in a step, over all ranks

_SMALL = {"reduce_bucket_size": 1000, "allgather_bucket_size": 1000}
DEEPSPEED = {
    "zero1": {"zero_optimization": {"stage": 1, **_SMALL}},
    "zero2": {"zero_optimization": {"stage": 2, "round_robin_gradients": True, **_SMALL}},
    "zero3": {"zero_optimization": {"stage": 3, "sub_group_size": 40, **_SMALL}},
    "zero0": {"zero_optimization": {"stage": 0}},
    "zero1-bf16": {
        "zero_optimization": {"stage": 1, **_SMALL},
        "bf16": {"enabled": True},
        "data_types": {"grad_accum_dtype": "fp32"},
    },
    "zero2-fp16": {"zero_optimization": {"stage": 2, **_SMALL}, "fp16": {"enabled": True, "initial_scale_power": 7}},
    "zero3-bf16": {"zero_optimization": {"stage": 3, **_SMALL}, "bf16": {"enabled": True}},
}


class Tied(nn.Module):
    """Odd sizes, a tied head, a frozen layer, and a buffer that changes."""

    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(11, 5), nn.Linear(5, 11)
        self.blocks = nn.ModuleList(Block(5) for _ in range(2))
        self.head.weight = self.embed.weight
        self.blocks[0].up.requires_grad_(False)
        self.register_buffer("calls", torch.zeros((), dtype=torch.int64))

    def forward(self, ids):
        self.calls += 1
        x = self.embed(ids)
        for block in self.blocks:
            x = block(x)
        logits = self.head(x).float() * (1 + self.calls.item() / 50)
        return nn.functional.cross_entropy(logits.flatten(0, 1), ((3 * ids + 1) % 11).flatten())


def model_of(seed):
    torch.manual_seed(seed)
    return Tied()


def groups_of(model):
    trained = [each for each in model.parameters() if each.requires_grad]
    return [
        {"params": [each for each in trained if each.dim() > 1], "weight_decay": 0.1},
        {"params": [each for each in trained if each.dim() == 1], "weight_decay": 0.0},
    ]


def optimizer_of(model):
    return torch.optim.AdamW(groups_of(model), lr=0.05, eps=1e-3)


def scheduler_of(optimizer):
    return torch.optim.lr_scheduler.MultiStepLR(optimizer, [2, 5], 0.5)


def rank_and_size():
    return (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)


def batch(step):
    rank, size = rank_and_size()
    return on_device(torch.randint(11, (ROWS, 4), generator=torch.Generator().manual_seed(step)).chunk(size)[rank])


def engine_of(deepspeed, name, seed, **fields):
    scheduler = {"warmup_max_lr": 0.05, "warmup_num_steps": 2, "total_num_steps": 12}
    config = DEEPSPEED[name] | {
        "train_batch_size": ROWS,
        "gradient_clipping": 1.0,
        "optimizer": {"type": "AdamW", "params": {"lr": 0.05, "eps": 1e-3, "torch_adam": True}},
        "scheduler": {"type": "WarmupDecayLR", "params": scheduler},
    }
    model = model_of(seed)
    return deepspeed.initialize(model=model, model_parameters=groups_of(model), config=config, **fields)[0]


def engine_steps(engine, count):
    """This rank's losses."""
    losses = []
    for _ in range(count):
        engine.backward(loss := engine(batch(engine.global_steps)))
        engine.step()
        losses.append(loss.item())
    return losses


def plain_steps(model, optimizer, scheduler, steps):
    losses = []
    for step in steps:
        (loss := model(batch(step))).backward()
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


TRAINERS = {"trainer-zero3": 3, "trainer-lora-zero2": 2}


def trainer_of(library, name, folder, seed):
    """`library` has a Trainer and its TrainingArguments. Dropout shows whether the random states come back."""
    batch_keys = ["train_batch_size", "train_micro_batch_size_per_gpu", "gradient_clipping"]
    config = {"zero_optimization": {"stage": TRAINERS[name], **_SMALL}} | dict.fromkeys(batch_keys, "auto")
    torch.manual_seed(0)
    model = llama(1, hidden_size=8, intermediate_size=6, num_attention_heads=2, attention_dropout=0.3)
    torch.manual_seed(seed)
    if "lora" in name:
        import peft

        model = peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"]))
    for parameter in (each for each in model.parameters() if each.requires_grad):
        nn.init.normal_(parameter, std=0.5)
    rows = torch.randint(VOCABULARY, (64, 6), generator=torch.Generator().manual_seed(0))
    options = {"max_steps": BEFORE + AFTER, "save_steps": BEFORE, "logging_steps": 1, "disable_tqdm": True}
    options |= {"learning_rate": 0.05, "adam_epsilon": 1e-3, "weight_decay": 0.1, "optim": "adamw_torch"}
    options |= {"per_device_train_batch_size": ROWS // 2, "dataloader_pin_memory": False, "bf16": False}
    args = library.TrainingArguments(str(folder), deepspeed=config, **options)
    return library.Trainer(model, args, train_dataset=[{"input_ids": each, "labels": each} for each in rows])


def logged(trainer):
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry][BEFORE:]
