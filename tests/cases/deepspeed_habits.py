"""What public scripts do besides the usual step. Each returns what must be the same under DeepSpeed and naught."""

import contextlib
from unittest import mock

import torch
import torch.distributed as dist
import torch.nn.functional as F
from harness.models import Stack
from torch import nn

SGD = {"type": "SGD", "params": {"lr": 0.1}}
ADAM = {"type": "Adam", "params": {"lr": 0.01, "eps": 1e-3, "torch_adam": True}}
CASES, TOLERANCES = [], {}


def at(*stages, tolerance=None):
    def register(habit):
        CASES.extend((habit, stage) for stage in stages)
        TOLERANCES.update({habit: tolerance} if tolerance else {})
        return habit

    return register


class Script:
    def __init__(self, deepspeed, stage, folder, **fields):
        self.deepspeed, self.stage, self.folder, self.fields = deepspeed, stage, str(folder), fields
        self.rank, self.generator = dist.get_rank(), torch.Generator().manual_seed(dist.get_rank())

    def config(self, **more):
        zero = {"stage": self.stage, "reduce_bucket_size": 1e4, "allgather_bucket_size": 1e4}
        config = {"train_micro_batch_size_per_gpu": 5, "gradient_clipping": 0, "optimizer": SGD}
        return config | {"zero_optimization": zero, "zero_allow_untested_optimizer": True} | more

    def start(self, model=None, **more):
        torch.manual_seed(0)
        model = model or Stack(depth=2)
        self.engine, self.optimizer, *_ = self.deepspeed.initialize(
            model=model, model_parameters=model.parameters(), config=self.config(**more), **self.fields
        )
        return self.engine

    def loss(self):
        x, y = (torch.randn(5, width, generator=self.generator) for width in (7, 1))
        return F.mse_loss(self.engine(x).float(), y)

    def train(self, micro_batches, before=lambda: None):
        for _ in range(micro_batches):
            before()
            self.engine.backward(self.loss())
            self.engine.step()

    def weights(self):
        """It ends the engine."""
        parameters = list(self.engine.module.parameters())
        with self.deepspeed.zero.GatheredParameters(parameters):
            weights = torch.cat([each.detach().flatten().float() for each in parameters])
        self.engine.destroy()
        return weights


def zeroing(script, subject):
    script.start(gradient_accumulation_steps=3)
    script.train(6, lambda: subject().zero_grad())
    return script.weights()


@at(0, 1, 2, 3)
def engine_zero_grad(script):
    return zeroing(script, lambda: script.engine)


@at(1, 2, 3)
def module_zero_grad(script):
    return zeroing(script, lambda: script.engine.module)


@at(1, 2, 3)
def optimizer_zero_grad(script):
    return zeroing(script, lambda: script.optimizer)


@at(0, 1, 2, 3)
def optimizer_step(script):
    engine = script.start(gradient_clipping=0.1)
    for _ in range(3):
        engine.backward(script.loss())
        script.optimizer.step()
    return script.weights()


@at(1, 2, 3)
def bare_backward(script):
    engine = script.start(gradient_accumulation_steps=3)
    for index in range(6):
        (engine.scale(script.loss()) if index % 2 else script.loss()).backward()
        engine.step()
    return script.weights()


@at(1, 2, 3)
def safe_weights(script):
    engine, utils = script.start(), script.deepspeed.utils
    script.train(1)
    weight = engine.module.first.weight
    before = utils.safe_get_full_fp32_param(weight).clone()
    utils.safe_set_full_fp32_param(weight, before * 2)
    after = utils.safe_get_full_fp32_param(weight).clone()
    engine.destroy()
    return before, after


@at(2, 3)
def safe_gradients_and_state(script):
    engine, utils = script.start(optimizer=ADAM), script.deepspeed.utils
    script.train(1)
    weight = engine.module.first.weight
    mean = utils.safe_get_full_optimizer_state(weight, "exp_avg").clone()
    utils.safe_set_full_optimizer_state(weight, mean * 3, "exp_avg")
    engine.backward(script.loss())
    utils.safe_set_full_grad(weight, utils.safe_get_full_grad(weight) * -2)
    engine.step()
    return mean, script.weights()


@at(3)
def safe_local_weights(script):
    engine, utils = script.start(), script.deepspeed.utils
    weight = engine.module.first.weight
    part = utils.safe_get_local_fp32_param(weight).clone()
    utils.safe_set_local_fp32_param(weight, part * (script.rank + 2))
    whole = utils.safe_get_full_fp32_param(weight).clone()
    engine.destroy()
    return part[:-1], whole  # the last element may be padding, which DeepSpeed leaves undefined


@at(1, 3)
def random_state_after_loading_weights(script):
    engine = script.start()
    engine.save_checkpoint(script.folder)
    torch.manual_seed(5 + script.rank)
    engine.load_checkpoint(script.folder, load_module_only=True)
    drawn = torch.rand(3)
    engine.destroy()
    return drawn


@at(2)
def loading_what_matches(script):
    script.start(nn.Sequential(nn.Linear(7, 4), nn.Linear(4, 1), nn.Tanh(), nn.LayerNorm(1)))
    script.train(1)
    script.engine.save_checkpoint(script.folder)
    script.engine.destroy()
    torch.manual_seed(1)
    script.start(nn.Sequential(nn.Linear(7, 4), nn.Linear(4, 1), nn.Linear(1, 1)))
    script.engine.load_checkpoint(script.folder, load_module_strict=False, load_module_only=True)
    return script.weights()


@at(3)
def modifier_rank(script):
    model = script.start().module
    for modifier, parameter in enumerate((model.first.weight, model.last.weight)):
        with script.deepspeed.zero.GatheredParameters(parameter, modifier_rank=modifier):
            parameter.data.fill_(script.rank + 5)
    with script.deepspeed.zero.GatheredParameters(model.first.bias, modifier_rank=0):
        if script.rank == 1:
            model.first.bias.data.fill_(9)
    return script.weights()


@at(3)
def modifier_rank_before_initialize(script):
    torch.manual_seed(0)
    with script.deepspeed.zero.Init(config_dict_or_path=script.config()):
        model = nn.Linear(7, 1)
        for modifier, parameter in enumerate(model.parameters()):
            with script.deepspeed.zero.GatheredParameters(parameter, modifier_rank=modifier):
                if script.rank == modifier:
                    parameter.data.fill_(modifier + 5)
    script.start(model)
    return script.weights()


@at(3)
def gathering_by_status(script):
    """The way in which RLHF scripts save a model."""
    engine, zero = script.start(), script.deepspeed.zero
    script.train(1)
    engine.empty_partition_cache()
    weight = engine.module.first.weight
    with zero.GatheredParameters([weight] if hasattr(weight, "ds_id") else []):
        seen = [
            weight.ds_status == zero.ZeroParamStatus.AVAILABLE,
            weight.ds_numel,
            *weight.ds_shape,
            weight.data.clone(),
        ]
    state = engine._zero3_consolidated_16bit_state_dict()
    engine.destroy()
    return seen, state and dict(state)


@at(2)
def leaf_modules(script):
    model, utils = Stack(depth=2), script.deepspeed.utils
    counts = [len(utils.set_z3_leaf_modules(model, [nn.Linear])), len(utils.unset_z3_leaf_modules(model, ["Linear"]))]
    counts += map(len, utils.set_z3_leaf_modules_by_suffix(model, ["irst", "none"], raise_if_not_found=False))
    return [*counts, utils.get_z3_leaf_modules(model) == [model.first], utils.z3_leaf_module(model.last)]


@at(2, 3)
def torch_autocast(script):
    """The loss alone: DeepSpeed rounds the gradients to bf16 to send them."""
    engine = script.start(torch_autocast={"enabled": True, "dtype": "bfloat16"})
    output = engine(torch.randn(5, 7, generator=script.generator))
    engine.backward(output.float().sum())
    engine.step()
    engine.destroy()
    return output.detach()


@at(1, 2, tolerance=1e-4)
def muon(script):
    """DeepSpeed would compile the iterations, and run them in 16 bits."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        if script.deepspeed.__name__ == "deepspeed":
            name = "deepspeed.runtime.zero.muon.original_muon.ns_compute_dtype"
            stack.enter_context(mock.patch(name, lambda method: torch.float32))
        params = {"lr": 0.02, "adam_lr": 0.005, "weight_decay": 0.1, "eps": 1e-3, "torch_adam": True}
        script.start(optimizer={"type": "Muon", "params": params})
        script.train(3)
    return script.weights()
