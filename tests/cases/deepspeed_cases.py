"""A training script for DeepSpeed or its stand-in, whichever it is given, and the configs that it is run with."""

import torch
import torch.nn.functional as F
from harness.models import Stack

STEPS, MICRO_BATCH, ACCUMULATION = 20, 3, 2

SCHEDULERS = {
    "WarmupLR": {"warmup_num_steps": 6},
    "WarmupDecayLR": {"warmup_min_lr": 1e-4, "warmup_num_steps": 5, "total_num_steps": 18, "warmup_type": "linear"},
    "WarmupCosineLR": {"warmup_num_steps": 4, "total_num_steps": 16, "warmup_min_ratio": 0.1},
    "LRRangeTest": {"lr_range_test_min_lr": 0.002, "lr_range_test_step_size": 4, "lr_range_test_staircase": True},
    "OneCycle": {
        "cycle_min_lr": 0.001,
        "cycle_max_lr": 0.02,
        "cycle_first_step_size": 6,
        "cycle_second_step_size": 8,
        "cycle_second_stair_count": 3,
        "decay_step_size": 2,
        "decay_lr_rate": 0.5,
        "decay_mom_rate": 0.01,
    },
}
SGD = {"type": "SGD", "params": {"lr": 0.05, "momentum": 0.9, "weight_decay": 0.01}}
ADAM = {"type": "Adam", "params": {"lr": 0.01, "eps": 1e-3, "torch_adam": True}}


def config_of(stage, optimizer, scheduler, **more):
    """The batch size is that of two ranks."""
    return {
        "train_batch_size": 2 * MICRO_BATCH * ACCUMULATION,
        "train_micro_batch_size_per_gpu": MICRO_BATCH,
        "optimizer": optimizer,
        "scheduler": {"type": scheduler, "params": SCHEDULERS[scheduler]},
        "zero_optimization": {"stage": stage, "reduce_bucket_size": 1e4, "allgather_bucket_size": 1e4},
        "zero_allow_untested_optimizer": True,
        **more,
    }


def model_and_data():
    torch.manual_seed(0)
    samples = 2 * MICRO_BATCH * ACCUMULATION * STEPS
    return Stack(depth=2), torch.utils.data.TensorDataset(torch.randn(samples, 7), torch.randn(samples, 1))


def train(deepspeed, config, **fields):
    """Return this rank's loss for each micro-batch, and each step's learning rate and gradient norm."""
    model, data = model_and_data()
    engine, _, loader, _ = deepspeed.initialize(
        model=model, model_parameters=model.parameters(), training_data=data, config=config, **fields
    )
    seen = {"loss": [], "lr": [], "norm": []}
    dtype = torch.bfloat16 if engine.bfloat16_enabled() else torch.float32
    for x, y in loader:
        loss = F.mse_loss(engine(x.to(engine.device, dtype)).float(), y.to(engine.device))
        seen["loss"].append(loss.item())
        engine.backward(loss)
        updates, lr = engine.is_gradient_accumulation_boundary(), engine.get_lr()[0]
        engine.step()
        if updates:
            seen["lr"].append(lr)
            seen["norm"].append(float(engine.get_global_grad_norm()))
    assert engine.global_steps == STEPS
    engine.destroy()
    return seen
