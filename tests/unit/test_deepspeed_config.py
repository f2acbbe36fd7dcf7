"""DeepSpeed configurations: their syntax, their keys, and the optimizers and schedules that they mean."""

import gzip
import json
import math
import subprocess
import sys
import warnings

import pytest
import torch

from naught import Config, ConfigError, LossScale, NaughtWarning
from naught.deepspeed_config import Auto, Batch, Conflict, read

CLEAN = {
    "train_batch_size": 64,
    "gradient_clipping": 0.5,
    "fp16": {"enabled": True, "initial_scale_power": 12},
    "optimizer": {"type": "Adam", "params": {"lr": 0.001, "betas": [0.8, 0.99]}},
    "zero_optimization": {"stage": 2, "offload_optimizer": {"device": "nvme", "nvme_path": "/fast//#1"}},
}
TEXT = json.dumps(CLEAN, indent=2)
BY_HAND = """// saved from a blog
{
  "_comment": "one", "_comment": "two",
  train_batch_size: "6.4e1"  # no comma
  'gradient_clipping': .5, /* a remark, with "quotes" and a } */
  "FP16": {"Enabled": "True", "initial_scale_power": 12.0, "hysteresis": null,},
  "optimizer": {"type": "adam", "params": {"lr": "1e-3", "betas": ["0.8", 0.99,],}},
  "zero_optimization": {"stage": "2", "stage": "2", "offload_optimizer": {"device": NVMe, "nvme_path": "/fast//#1"}},
}
"""
LEFT_TO_THE_TRAINER = {
    **dict.fromkeys(("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_clipping"), "auto"),
    "fp16": {"enabled": "auto", "initial_scale_power": 8},
    "bf16": {"enabled": "auto"},
    "optimizer": {"type": "AdamW", "params": dict.fromkeys(("lr", "betas", "eps", "weight_decay"), "auto")},
    "scheduler": {
        "type": "WarmupDecayLR",
        "params": dict.fromkeys(("warmup_min_lr", "warmup_max_lr", "warmup_num_steps", "total_num_steps"), "auto"),
    },
    "zero_optimization": {"stage": "auto", "reduce_bucket_size": "auto"},
}


def meaning(settings):
    return settings.fields, settings.optimizer, settings.scheduler, settings.clip, settings.batch, settings.remarks()


def zero(**keys):
    return {"zero_optimization": keys}


def config_of(source, ranks=None):
    return Config.from_deepspeed(read(source, ranks=ranks))


@pytest.mark.parametrize(
    "saved",
    [
        TEXT.encode(),
        TEXT.encode("utf-8-sig"),
        TEXT.replace("\n", "\r\n").encode("utf-16"),
        gzip.compress(TEXT.encode()),
        BY_HAND.encode(),
    ],
    ids=["clean", "mark", "windows", "gzip", "by hand"],
)
def test_a_file_as_people_save_it_reads_as_the_dict_does(tmp_path, saved):
    (path := tmp_path / "ds.json").write_bytes(saved)
    assert meaning(read(path)) == meaning(read(str(path))) == meaning(read(CLEAN)) == meaning(read(TEXT))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "is empty"),
        ("compute_environment: LOCAL_MACHINE", "line 1, column 1: expected {"),
        ('{"train_batch_size": 8,\n "train_batch_size": 16}', "line 2, column 2: .*'train_batch_size' is there twice"),
        ('{"train_batch_size": 8, "Train_Batch_Size": 16}', "train_batch_size in two spellings"),
        ('{"bf16": {"enabled": true}, "bfloat16": {"enabled": false}}', "bf16.enabled is there in two spellings"),
        ('{"train_batch_size": 1,024}', "line 1, column 27: expected a colon"),
        ('{"gradient_clipping": 1 "steps_per_print": 2}', "column 25: expected a comma"),
        ('{"fp16": {"enabled": true}\n', "expected a comma or }, but the file ends"),
        ("{} {}", "expected the end of the file"),
        ("{\u201cfp16\u201d: {}}", "curled this quote"),
        (r'{"aio": "C:\data"}', "backslash"),
        ('{"train_batch_size": ${BATCH}}', "line 1, column 23"),
        ('{"aio": ' + "[" * 100_000, "limit of 32 levels"),
        ("{" + " " * 2**20 + "}", "limit of 1,048,576 characters"),
        ('{"train_batch_size": ' + "9" * 5000 + "}", "train_batch_size must be a whole number"),
        (json.dumps(dict.fromkeys(range(2000), 0)), "limit of 1,000 keys"),
        ('{"gradient_clipping": NaN}', "gradient_clipping must be a number"),
        ('{"gradient_clipping": 1e999}', "gradient_clipping must be a number"),
        ('{"model_type": "llama", "hidden_size": 64}', "none of its keys is DeepSpeed's"),
    ],
    ids=lambda value: value[:24],
)
def test_a_file_that_cannot_be_read_is_named_with_the_cause(tmp_path, text, cause):
    (path := tmp_path / "ds.json").write_text(text)
    with pytest.raises(ConfigError, match=f"ds.json.*{cause}"):
        read(path)


@pytest.mark.parametrize(
    ("source", "fields"),
    [
        ({}, {"stage": 0}),
        ({"zero_optimization": True}, {"stage": 1}),
        (LEFT_TO_THE_TRAINER, {}),
        (zero(stage=2, cpu_offload=True), {"stage": 2, "offload_optimizer": "cpu"}),
        (zero(stage=3, cpu_offload_params=True), {"offload_parameters": "cpu"}),
        (zero(stage=3, offload_optimizer={"device": "none"}, offload_param={"pin_memory": True}), {}),
        (
            zero(stage=3, offload_optimizer={"device": "cpu"}, offload_param={"device": "nvme", "nvme_path": "/n"}),
            {"offload_optimizer": "cpu", "offload_parameters": "disk", "offload_folder": "/n"},
        ),
        (zero(stage=2, offload_param={"device": "cpu"}, zero_quantized_gradients=True), {"stage": 2}),
        (zero(stage=3, zero_quantized_weights=True), {"quantize": "weights"}),
        (zero(stage=3, zero_quantized_gradients=True), {"quantize": "gradients"}),
        (
            zero(stage=3, zero_quantized_weights=True, zero_quantized_gradients=True, zero_hpz_partition_size=8),
            {"quantize": True, "host_copy": True},
        ),
        (zero(stage=3, mics_shard_size=2), {"replicas": 4}),
        (
            {"expert_parallel": {"enabled": True, "autoep_size": 4, "preset_model": "mixtral", "top_k": "auto"}},
            {"stage": 0, "expert_parallel": 4},
        ),
        ({"sequence_parallel_size": 2}, {"stage": 0, "sequence_parallel": 2}),
        ({"expert_parallel": {"enabled": False, "autoep_size": 4, "top_k": 1}}, {"stage": 0}),
        (
            zero(stage=3, mics_shard_size=2) | {"tensor_parallel": {"autotp_size": 2}},
            {"replicas": 2, "tensor_parallel": 2},
        ),
        (
            {"bfloat16": {"enabled": True}, "data_types": {"grad_accum_dtype": "bfloat16"}, "amp": {"enabled": False}},
            {"stage": 0, "precision": "bf16", "grad_precision": "bf16"},
        ),
        ({"fp16": {"enabled": True}}, {"stage": 0, "precision": "fp16", "loss_scale": LossScale(hysteresis=2)}),
        ({"fp16": {"enabled": True, "loss_scale": 128}}, {"stage": 0, "precision": "fp16", "loss_scale": 128}),
        ({"fp16": {"enabled": False, "loss_scale": 128}}, {"stage": 0}),
    ],
)
def test_sharding_keys_become_fields(source, fields):
    assert config_of(source, ranks=8) == Config(**fields)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ({"expert_parallel": {"enabled": True, "top_k": 1}}, "expert_parallel.top_k would change the result"),
        ({"gradient_cliping": 1}, "Did you mean gradient_clipping?"),
        ({"zero_optimisation": {"stage": 3}}, "Did you mean zero_optimization?"),
        ({"bf16": {"enable": True}}, "Did you mean bf16.enabled?"),
        ({"stage": 3}, "Did you mean zero_optimization.stage?"),
        (zero(gradient_clipping=1), "Did you mean gradient_clipping?"),
        (zero(offload_optimiser={"device": "cpu"}), "Did you mean zero_optimization.offload_optimizer?"),
        (zero(colour="blue"), "zero_optimization.colour is not a DeepSpeed key"),
        (zero(stage=4), "stage must be a whole number, 0 to 3, not 4"),
        (zero(stage=True), "stage must be a whole number"),
        (zero(offload_optimizer="cpu"), "offload_optimizer must be a section"),
        (zero(offload_optimizer={"device": "gpu"}), 'must be one of "none", "cpu", "nvme"'),
        (zero(stage=2, offload_optimizer={"device": "nvme"}), "needs zero_optimization.offload_optimizer.nvme_path"),
        (zero(stage=3, mics_shard_size=3), "mics_shard_size, 3, does not divide the 8"),
        (zero(zenflow={"topk_ratio": 0.1}), "zenflow would change the result"),
        ({"train_batch_size": 2.5}, "train_batch_size must be a whole number"),
        ({"fp16": {"enabled": "yes please"}}, "must be true or false"),
        ({"fp16": {"enabled": True}, "bf16": {"enabled": True}}, "both true"),
        ({"fp16": {"enabled": True, "min_loss_scale": 0}}, "fp16.min_loss_scale must be above 0"),
        ({"fp16": {"fp16_master_weights_and_grads": "true"}}, "fp16_master_weights_and_grads would change the result"),
        ({"amp": {"enabled": True}}, "amp would change the result"),
        ({"gradient_allreduce_op": "sum"}, "gradient_allreduce_op would change the result"),
        ({"managed_gradient_accumulation": False}, "managed_gradient_accumulation would change the result"),
        ({"compression_training": {"pruning": {"shared": {"enabled": True}}}}, "compression_training would change"),
        ({"optimizer": {"type": "OneBitAdam"}}, "OneBitAdam, but naught does not compress"),
        ({"optimizer": {"type": "AdamV"}}, "Did you mean Adam"),
        ({"optimizer": {"params": {"lr": 1}}}, "has params but no type"),
        ({"optimizer": {"type": "Adam", "params": {"weight_decya": 1}}}, "Did you mean weight_decay?"),
        ({"optimizer": {"type": "Adam", "params": {"betas": [0, 9, 0, 99]}}}, "betas must be two numbers"),
        ({"optimizer": {"type": "Adam", "params": {"max_grad_norm": 1}}}, "Set gradient_clipping"),
        ({"optimizer": {"type": "Adam", "params": {"bias_correction": False}}}, "bias_correction is false"),
        ({"optimizer": {"type": "SGD", "params": {"betas": [0.8, 0.9]}}}, "betas is not a parameter of SGD"),
        ({"scheduler": {"type": "WarmupDecayLR"}}, "needs scheduler.params.total_num_steps"),
        ({"scheduler": {"type": "WarmupLR", "params": {"warmup_type": "cosine"}}}, 'one of "log", "linear"'),
        ("no/such.json", "does not exist"),
        (None, "a path or a dict"),
    ],
)
def test_what_would_change_the_result_is_refused_by_name(source, message):
    with pytest.raises(ConfigError) as refusal:
        read(source, ranks=8)
    assert message in str(refusal.value)


def test_from_deepspeed_warns_once_of_all_that_it_leaves_out():
    source = CLEAN | zero(stage=3, overlap_comm=True, stage3_param_persitence_threshold=1) | {"my_own": 1}
    with pytest.warns(NaughtWarning) as caught:
        Config.from_deepspeed(source)
    (warning,) = caught
    assert warning.filename == __file__
    for part in (
        "your loop must see to optimizer, gradient_clipping, train_batch_size.",
        "leave the result as it is: zero_optimization.overlap_comm.",
        "Did you mean zero_optimization.stage3_param_persistence_threshold?",
        "my_own is not a DeepSpeed key",
    ):
        assert part in str(warning.message)


def test_from_deepspeed_is_silent_where_all_is_honoured_and_on_other_ranks(monkeypatch):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert Config.from_deepspeed(zero(stage=1)) == Config(stage=1)
        monkeypatch.setenv("RANK", "1")
        assert Config.from_deepspeed(CLEAN).stage == 2


@pytest.mark.filterwarnings("ignore::naught.NaughtWarning")
def test_keywords_replace_the_files_fields_and_settle_its_precision():
    assert Config.from_deepspeed(LEFT_TO_THE_TRAINER, precision="fp16").loss_scale.initial == 256
    config = Config.from_deepspeed(CLEAN, precision="bf16", recompute=True)
    assert (config.stage, config.precision, config.loss_scale, config.recompute) == (2, "bf16", "dynamic", True)
    with pytest.raises(ConfigError, match="Did you mean 'recompute'"):
        Config.from_deepspeed(CLEAN, recomptue=True)


def test_auto_takes_the_callers_values():
    rates = {"lr": 0.02, "betas": (0.5, 0.6), "eps": 1e-3, "weight_decay": 0.2}
    auto = Auto(micro_batch=4, accumulation=3, clip=0.3, precision="bf16", warmup_steps=0, total_steps=9, **rates)
    settings = read(LEFT_TO_THE_TRAINER, auto)
    assert (settings.fields, settings.clip, settings.conflicts) == ({"stage": 3, "precision": "bf16"}, 0.3, ())
    assert (settings.batch.over(2), settings.optimizer.params) == ((24, 4, 3), rates)
    assert [settings.scheduler.options(done, 1.0)["lr"] for done in (0, 3, 10)] == [0, 0.02, 0]


def test_an_auto_that_nobody_settles_is_named_where_it_is_needed():
    settings = read(LEFT_TO_THE_TRAINER, Auto(betas=(0.5, 0.6), eps=1e-3, weight_decay=0))
    assert settings.clip is None
    with pytest.raises(ConfigError, match='leaves optimizer.params.lr "auto"'):
        settings.optimizer.build([torch.zeros(1)])
    with pytest.raises(ConfigError, match="scheduler.params.total_num_steps"):
        settings.scheduler.build(torch.optim.SGD([torch.zeros(1)]))
    with pytest.raises(ConfigError, match="no batch size"):
        settings.batch.over(2)


def test_a_value_that_differs_from_the_callers_is_kept_and_reported():
    settings = read(CLEAN, Auto(lr=0.5, betas=(0.8, 0.99), clip=0.5, precision="fp32", weight_decay=0.1))
    lr, fp16 = Conflict("optimizer.params.lr", 0.001, "lr", 0.5), Conflict("fp16.enabled", True, "precision", "fp32")
    assert set(settings.conflicts) == {lr, fp16}
    assert meaning(settings) == meaning(read(CLEAN))


def test_missing_clipping_is_one_and_says_so():
    assert (read({}).clip, read({}, Auto(clip=0)).clip, read({"gradient_clipping": 0}).clip) == (1.0, 0, 0)
    assert "gradient_clipping is missing, so it is 1.0" in read({}).remarks()[0]


@pytest.mark.parametrize(
    ("known", "sizes"),
    [
        ((48, 3, 4), (48, 3, 4)),
        ((48, 3, None), (48, 3, 4)),
        ((48, None, 4), (48, 3, 4)),
        ((None, 3, 4), (48, 3, 4)),
        ((48, None, None), (48, 12, 1)),
        ((None, 3, None), (12, 3, 1)),
        ((48, 3, 2), "48, is not equal to .* 3 x .* 2 x 4 data-parallel ranks"),
        ((48, 5, None), "not a multiple of train_micro_batch_size_per_gpu 5 x 4"),
        ((2, None, None), "2, is not a multiple of 4 data-parallel ranks"),
        ((None, None, 4), "no batch size"),
    ],
)
def test_the_batch_sizes_give_each_other(known, sizes):
    if isinstance(sizes, str):
        with pytest.raises(ConfigError, match=sizes):
            Batch(*known).over(4)
    else:
        assert Batch(*known).over(4) == sizes


def built(name, weight=None, **params):
    settings = read({"optimizer": {"type": name, "params": params}})
    return settings.optimizer.build([torch.zeros(1) if weight is None else weight])


@pytest.mark.parametrize(
    ("name", "params", "kind", "decay"),
    [
        ("Adam", {}, torch.optim.AdamW, 0),
        ("AdamW", {"adam_w_mode": False}, torch.optim.AdamW, 0),
        ("Adam", {"adam_w_mode": False, "weight_decay": 0.1}, torch.optim.Adam, 0.1),
        ("Adam", {"torch_adam": True}, torch.optim.AdamW, 0.01),
        ("Adam", {"torch_adam": True, "adam_w_mode": False}, torch.optim.Adam, 0),
        ("rmsprop", {"weight_decay": "1e-2"}, torch.optim.RMSprop, 0.01),
    ],
)
def test_optimizers_have_deepspeeds_meaning_and_defaults(name, params, kind, decay):
    optimizer = built(name, **params)
    assert (type(optimizer), optimizer.defaults["weight_decay"]) == (kind, decay)


def after(gradients, name, **params):
    weight = torch.tensor([3.0, -4.0], dtype=torch.float64)
    optimizer = built(name, weight, **params)
    for gradient in gradients:
        weight.grad = weight.new_tensor(gradient)
        optimizer.step()
    return weight.tolist()


def test_lion_follows_the_sign_of_its_momentum():
    # The second gradient turns only the second weight: 0.5 * 0.25 * (1, 1) + 0.5 * (-0.2, -0.3).
    params = {"lr": 0.1, "betas": [0.5, 0.75], "weight_decay": 1}
    expected = [(3 * 0.9 - 0.1) * 0.9 - 0.1, (-4 * 0.9 - 0.1) * 0.9 + 0.1]
    assert after([[1, 1], [-0.2, -0.3]], "Lion", **params) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("params", "length"),
    [
        ({"bias_correction": False}, 0.5),
        ({}, 0.5 * 0.2 / 0.1),
        ({"bias_correction": False, "max_coeff": 2}, 0.1 * 2**0.5),
    ],
)
def test_lamb_moves_a_tensor_in_proportion_to_its_norm(params, length):
    # The weight's norm is 5, and the first update is (1, -1) * 0.1 / 0.2.
    moved = length / 2**0.5
    assert after([[2, -7]], "Lamb", lr=0.1, betas=[0.9, 0.96], **params) == pytest.approx([3 - moved, -4 + moved])


def along(name, params, steps):
    optimizer = torch.optim.Adam([torch.zeros(1)], lr=0.5)
    scheduler, seen = read({"scheduler": {"type": name, "params": params}}).scheduler.build(optimizer), []
    for _ in range(steps):
        assert scheduler.get_last_lr() == [optimizer.param_groups[0]["lr"]]
        seen.append(dict(optimizer.param_groups[0]))
        optimizer.step()
        scheduler.step()
    return seen


@pytest.mark.parametrize(
    ("name", "params", "rates"),
    [
        ("WarmupLR", {"warmup_num_steps": 4}, [0, 0, 0.25, 0.5 * math.log(3, 4), 0.5, 0.5]),
        ("WarmupLR", {"warmup_num_steps": 1, "warmup_type": "linear", "warmup_min_lr": 0.1}, [0.1, 0.1, 0.3, 0.5, 0.5]),
        ("WarmupDecayLR", {"warmup_num_steps": 2, "total_num_steps": 4}, [0, 0, 1e-3, 1e-3, 5e-4, 0, 0]),
        (
            "WarmupCosineLR",
            {"warmup_num_steps": 2, "total_num_steps": 4, "warmup_min_ratio": 0.2},
            [0, 0.1, 0.5, 0.250025, 5e-5, 5e-5],
        ),
        ("LRRangeTest", {"lr_range_test_step_size": 2}, [1e-3, 1.5e-3, 2e-3]),
        ("LRRangeTest", {"lr_range_test_step_size": 2, "lr_range_test_staircase": True}, [1e-3, 1e-3, 2e-3]),
        ("StepLR", {"step_size": "2", "gamma": 0.5}, [0.5, 0.5, 0.25]),
    ],
)
def test_schedules_have_deepspeeds_rates(name, params, rates):
    assert [group["lr"] for group in along(name, params, len(rates))] == pytest.approx(rates)


def test_one_cycle_moves_the_momentum_too():
    cycle = {"cycle_min_lr": 0.1, "cycle_max_lr": 0.3, "cycle_first_step_size": 2}
    seen = along("OneCycle", cycle | {"decay_step_size": 1, "decay_lr_rate": 1, "decay_mom_rate": 0.1}, 6)
    assert [group["lr"] for group in seen] == pytest.approx([0.1, 0.2, 0.3, 0.2, 0.1, 0.05])
    assert [group["betas"][0] for group in seen] == pytest.approx([0.8, 0.85, 0.8, 0.85, 0.9, 0.99])
    assert {group["betas"][1] for group in seen} == {0.99}


def test_rates_by_group_must_fit_the_optimizer():
    with pytest.raises(ConfigError, match="warmup_max_lr has 2 values, but the optimizer has 1 groups"):
        along("WarmupLR", {"warmup_max_lr": [0.1, 0.2]}, 1)


def test_reading_a_config_imports_no_torch():
    program = (
        f"import sys, naught; naught.Config.from_deepspeed({LEFT_TO_THE_TRAINER}); assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-W", "ignore", "-c", program], check=True)
