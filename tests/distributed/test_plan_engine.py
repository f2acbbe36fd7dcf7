"""A plan against what the engine really holds and sends, and against what autograd really keeps."""

import dataclasses

import harness
import pytest
import torch
import virtual_gpu
from torch import nn

import naught
from naught.engine.lookup import engine_of
from naught.planning.calibration import ProbePredictor, fitted
from naught.planning.hosts import machine_of
from naught.planning.language import language_workload
from naught.planning.probes import probes_for
from naught.planning.search import Space, estimate
from naught.planning.staging import staging_bytes
from naught.planning.states import model_states
from naught.planning.transformer import Transformer
from naught.planning.workload import Workload

OPTIMIZERS = {
    "adamw": torch.optim.AdamW,
    "sgd": torch.optim.SGD,
    "momentum": lambda parameters: torch.optim.SGD(parameters, momentum=0.9),
    "adafactor": torch.optim.Adafactor,
}
SENT = {"transport": "collective"}


def mixture():
    import transformers  # here, since every rank imports this file

    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.MixtralConfig(**sizes, num_hidden_layers=2, vocab_size=128, num_local_experts=4)
    return transformers.MixtralForCausalLM(config)


def loss_of(model, tokens):
    if isinstance(model, Transformer):
        return naught.chunked_cross_entropy(model(tokens), model.head, tokens)
    return naught.chunked_cross_entropy(model.model(tokens, use_cache=False)[0], model.lm_head, tokens)


def build(kind, frozen, fields=()):
    model = mixture() if {"expert_parallel", "sequence_parallel"} & set(fields) else Transformer(4, 128, 512, 256)
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(not (frozen and frozen in name))
    return model, OPTIMIZERS[kind]([parameter for parameter in model.parameters() if parameter.requires_grad])


def train(rank, fields, kind, frozen):
    (model, optimizer), tokens = build(kind, frozen, fields), torch.arange(128, device=harness.device()).view(2, 64)
    naught.shard(model, optimizer, device=harness.device(), **fields)
    for _ in range(2):
        before = naught.report(model).sent
        naught.forward_backward(model, loss_of, [tokens] * 4)
        optimizer.step()
        optimizer.zero_grad()
    report = naught.report(model)
    naught.close(model)
    held = {
        (kind, tier): n for kind in ("parameters", "gradients", "optimizer") for tier, n in report.tiers[kind].items()
    }
    return held, report.sent - before


@pytest.mark.halved
@pytest.mark.filterwarnings("ignore::naught.NaughtWarning")
@pytest.mark.parametrize(
    ("size", "fields", "kind", "frozen"),
    [
        (2, {"stage": 0}, "adamw", None),
        (2, {"stage": 1, "precision": "bf16", **SENT}, "momentum", None),
        (3, {"stage": 2, "precision": "bf16", "grad_precision": "bf16"}, "adamw", None),
        (3, {"stage": 3, "precision": "bf16", **SENT}, "adamw", "up"),
        (2, {"stage": 3, "recompute": True, **SENT}, "sgd", "embedding"),
        (2, {"stage": 3, "state_precision": "int8"}, "adamw", "up"),
        (2, {"stage": 1}, "adafactor", None),
        (2, {"stage": 3, "offload_optimizer": "disk", "offload_parameters": "disk"}, "adamw", None),
        (2, {"stage": 1, "offload_optimizer": "disk", **SENT}, "adamw", None),
        (4, {"stage": 3, "tensor_parallel": 2, **SENT}, "adamw", None),
        (4, {"stage": 3, "pipeline_parallel": 2, **SENT}, "adamw", None),
        (2, {"stage": 1, "pipeline_parallel": 2}, "adamw", None),
        (4, {"stage": 2, "replicas": 2, **SENT}, "adamw", None),
        (2, {"stage": 3, "keep_gathered": 10**7, **SENT}, "adamw", None),
        (2, {"stage": 3, "round_size": 3, **SENT}, "adamw", None),
        (2, {"stage": 3, "expert_parallel": 2, "precision": "bf16", "recompute": True, **SENT}, "adamw", None),
        (4, {"stage": 3, "expert_parallel": 2, "recompute": True, **SENT}, "adamw", None),
        (4, {"stage": 3, "expert_parallel": 2, "round_size": 4, **SENT}, "adamw", None),
        (4, {"stage": 1, "expert_parallel": 2, **SENT}, "adamw", None),
        (4, {"stage": 1, "sequence_parallel": 4, "recompute": True, **SENT}, "adamw", None),
        (2, {"stage": 3, "sequence_parallel": 2, "expert_parallel": 2, **SENT}, "adamw", None),
    ],
    ids=str,
)
def test_model_states_and_traffic_are_the_engines(ranks, tmp_path, size, fields, kind, frozen):
    assert_planned(ranks(size), tmp_path, fields, kind, frozen)


@pytest.mark.halved
@pytest.mark.parametrize(
    ("fields", "frozen"),
    [
        ({"stage": 3, "precision": "bf16"}, "up"),
        ({"stage": 3, "precision": "bf16", "grad_precision": "bf16"}, None),
        ({"stage": 1, "precision": "bf16"}, None),
        ({"stage": 3, "precision": "bf16", "keep_fp32": ["LayerNorm", "mix"], "state_precision": "bf16"}, None),
        ({"stage": 2, "offload_optimizer": "cpu"}, None),
        ({"stage": 3, "precision": "bf16", "offload_optimizer": "cpu"}, None),
        ({"stage": 3, "precision": "bf16", "offload_optimizer": "disk", "offload_parameters": "cpu"}, "up"),
    ],
    ids=str,
)
def test_model_states_and_traffic_are_the_engines_on_gpus(ranks, tmp_path, fields, frozen):
    assert_planned(ranks(2), tmp_path, fields, "adamw", frozen, gpu=True)


def assert_planned(job, folder, fields, kind, frozen, gpu=False):
    size, fields = job.size, fields | ({"offload_folder": str(folder)} if "disk" in fields.values() else {})
    held, sent = zip(*job.run(train, fields, kind, frozen, backend="cuda" if gpu else None), strict=True)
    (model, optimizer), config = build(kind, frozen, fields), naught.Config(**fields)
    workload = language_workload(model, 64, optimizer, config, gpu)
    rows = 8 * size // config.ranks_per_batch
    setting = Space(workload, machine_of("h100" if gpu else "cpu", False, size), {}, rows, 2).setting(fields)
    planned = model_states(setting)
    for key in {key for each in (*held, *planned) for key in each}:
        assert max(each.get(key, 0) for each in planned) == pytest.approx(max(e.get(key, 0) for e in held), rel=0.01), (
            key
        )
    if kind != "adafactor":  # whose traffic depends on where each tensor's owner happens to be
        assert estimate(setting).sent == pytest.approx(sum(sent) / size, rel=0.1)


def peak_of_a_step(rank, fields):
    model, tokens = mixture(), torch.randint(128, (128, 8), generator=torch.Generator().manual_seed(0)).cuda()
    naught.shard(model, optimizer := torch.optim.AdamW(model.parameters()), device="cuda", **fields)
    for _ in range(3):
        with virtual_gpu.recording() as step:
            loss_of(model, tokens).backward()
            optimizer.step()
            optimizer.zero_grad()
    naught.close(model)
    return step.peak


@pytest.mark.parametrize("recompute", [False, True])
def test_the_peak_with_expert_parallelism_is_the_virtual_gpus(ranks, recompute):
    """The plan takes the load to be even, so it is held to the mean of the ranks. Short rows make attention small."""
    fields = {"expert_parallel": 2, "recompute": recompute}
    peaks = ranks(2).run(peak_of_a_step, fields, backend="cuda")
    workload = language_workload(mixture(), 8, "adamw", naught.Config(), gpu=True)
    memory = estimate(Space(workload, machine_of("h100", False, 2), {}, 256, 128).setting(fields)).memory
    assert memory.peak - memory.runtime == pytest.approx(sum(peaks) / 2, rel=0.05)


def staging(rank, fields):
    (model, optimizer), tokens = build("adamw", None), torch.arange(512, device="cuda").view(2, 256)
    naught.shard(model, optimizer, device="cuda", **fields)
    for _ in range(2):
        naught.chunked_cross_entropy(model(tokens), model.head, tokens).backward()
        optimizer.step()
        optimizer.zero_grad()
    engine = engine_of(model)
    stores = [*engine.states.stores.by_tier.values(), engine.recompute.checkpoints.store]
    found = sum(store.gpu_staging for store in stores), sum(store.staging for store in stores)
    naught.close(model)
    return found


@pytest.mark.parametrize("tier", ["cpu", "disk"])
@pytest.mark.parametrize("name", ["offload_optimizer", "offload_parameters", "offload_activations"])
def test_staging_buffers_are_the_engines_on_gpus(ranks, tmp_path, name, tier):
    fields = {name: tier, "recompute": True} | ({"offload_folder": str(tmp_path)} if tier == "disk" else {})
    (on_device, on_host), _ = ranks(2).run(staging, fields, backend="cuda")
    workload = language_workload(build("adamw", None)[0], 256, "adamw", naught.Config(), gpu=True)
    planned = staging_bytes(Space(workload, machine_of("h100", False, 2), {}, 4, 2).setting(fields), 0)
    assert planned[1] == pytest.approx(on_host, rel=0.01)
    # The plan takes each of a store's buffers on the device to be as large as its largest window.
    assert on_device <= planned[0] <= 2 * on_device


def saved_bytes(model, sample):
    weights, saved = {each.untyped_storage().data_ptr() for each in model.parameters()}, {}

    def pack(tensor):
        saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        model.train()(**sample)
    return sum(storage.nbytes() for address, storage in saved.items() if address not in weights)


@pytest.mark.parametrize("name", ["llama", "gpt2", "mixtral"])
def test_a_trace_of_two_rows_tells_what_autograd_keeps_of_five(name):
    import transformers  # here, since every rank imports this file

    sizes = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4, "vocab_size": 300}
    sizes |= {} if name == "gpt2" else {"intermediate_size": 96, "num_key_value_heads": 4}
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(name, **sizes))

    def sample(rows):
        tokens = torch.arange(rows * 48).view(rows, 48)
        return {"input_ids": tokens, "labels": tokens, "use_cache": False}

    workload = Workload(model, lambda model, each: model(**each).loss, sample(2), 2, "sgd", naught.Config(), gpu=False)
    assert workload.costs(5, naught.Config()).kept.sum() == pytest.approx(saved_bytes(model, sample(5)), rel=0.02)


def test_frozen_layers_before_the_first_trained_one_keep_nothing():
    model = nn.Sequential(*(nn.Sequential(nn.Linear(64, 64), nn.GELU()) for _ in range(8)))
    whole = naught.plan(model, torch.ones(512, 64), device="cpu").activations["kept"]
    model[:6].requires_grad_(False)
    assert naught.plan(model, torch.ones(512, 64), device="cpu").activations["kept"] < 0.45 * whole


def test_a_long_pipeline_is_priced_from_a_few_rounds(monkeypatch):
    with torch.device("meta"):
        workload = language_workload(Transformer(8, 1024, 512, 4096), 512, "adamw", naught.Config(), gpu=True)
    space = Space(workload, machine_of("t4", False, 8), {}, 2 * 42, 1)
    short = estimate(space.setting({"pipeline_parallel": 4}))
    monkeypatch.setattr("naught.planning.setting._ROUNDS", 100)
    whole = estimate(space.setting({"pipeline_parallel": 4}))
    assert (short.seconds, short.sent) == pytest.approx((whole.seconds, whole.sent), rel=0.02)
    assert short.memory.peak >= whole.memory.peak and whole.bubble > 0


def test_a_calibration_recovers_the_speeds_behind_its_times():
    machine, probes = machine_of("cpu", False, 2), probes_for(gpu=False, ranks=2, disk=True)
    factors = {name: (0.4, 2.5)[index % 2] for index, name in enumerate(probes)}
    true = dataclasses.replace(
        machine.speeds, **{name: getattr(machine.speeds, name) * f for name, f in factors.items()}
    )
    predictor = ProbePredictor(machine, "fp32")
    seconds = {name: predictor.seconds(probe, true) for name, probe in probes.items()}
    update = 16 * predictor.setting(probes["accumulate"], true).workload.size / 2 / true.update
    found = fitted(machine, "fp32", probes, {"seconds": seconds, "update": update, "speeds": {}})
    assert {name: predictor.seconds(probe, found) for name, probe in probes.items()} == pytest.approx(seconds, rel=0.03)
    assert (found.matmul, found.gather, found.disk) == pytest.approx((true.matmul, true.gather, true.disk), rel=0.1)
