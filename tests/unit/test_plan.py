"""`naught plan` as a user runs it, and the ZeRO paper's figures."""

import dataclasses
import json
import shlex
import subprocess
import sys
from decimal import Decimal

import pytest
import torch
import transformers
from train_models import saved

import naught
from naught import ConfigError
from naught.cli import main
from naught.planning.hosts import machine_of
from naught.planning.language import language_workload
from naught.planning.machines import HOPPER, known_as
from naught.planning.plan import Plan
from naught.planning.search import Space, estimate
from naught.planning.states import model_states, on_device
from naught.planning.timing import compute_seconds
from naught.planning.transformer import transformer_of
from naught.sizes import byte_count, byte_rate, parameter_count
from naught.train.models.pretrained import Pretrained
from naught.train.options import Options

PAPER = {"precision": "bf16", "grad_precision": "bf16"}
# Rajbhandari et al., ZeRO, Table 1: GB at stages 1 to 3, for 1, 4, 16, 64, 256 and 1024 devices.
TABLE_1 = {
    7.5e9: "120 120 120, 52.5 41.3 30, 35.6 21.6 7.5, 31.4 16.6 1.88, 30.4 15.4 0.47, 30.1 15.1 0.12",
    128e9: "2048 2048 2048, 896 704 512, 608 368 128, 536 284 32, 518 263 8, 513 257 2",
    1e12: "16000 16000 16000, 7000 5500 4000, 4750 2875 1000, 4187 2218 250, 4046 2054 62.5, 4011 2013 15.6",
}
# Its Table 2: billions of parameters at stages 0 to 3, by tensor degree, on 64 times as many devices of 32 GB.
TABLE_2 = {
    1: (2, 7.6, 14.4, 128),
    2: (4, 15.2, 28.8, 256),
    4: (8, 30.4, 57.6, 500),
    8: (16, 60.8, 115.2, 1000),
    16: (32, 121.6, 230.4, 2000),
}
TINY = "--parameters 30M --layers 2 --sequence 64"


@pytest.fixture
def command(capsys):
    def run(line, status=0):
        assert main(["plan", *shlex.split(line)]) == status
        out, err = capsys.readouterr()
        return err if status else json.loads(out) if "--json" in line else out

    return run


def workload_of(sequence=8, **shape):
    return language_workload(transformer_of(**shape), sequence, "adamw", naught.Config(**PAPER), gpu=True)


def test_the_papers_figure_1(command):
    stages = command("--parameters 7.5e9 --devices 64 --paper --json")["stages"]
    assert [f"{stages[stage]['model_states'] / 1e9:.3g}" for stage in "0123"] == ["120", "31.4", "16.6", "1.88"]
    assert "max_parameters" not in stages["3"]


def test_stage_3_holds_two_bytes_less_than_the_paper_counts(command):
    line = "--parameters 7.5e9 --layers 4 --devices 64 --precision bf16 --json"
    for flags, nbytes in ("", 16), ("--grad-precision bf16", 14):
        assert command(f"{line} {flags}")["stages"]["3"]["model_states"] == pytest.approx(nbytes * 7.5e9 / 64, rel=1e-4)


def test_the_papers_accounting_follows_the_optimizer_and_offload_on_any_device(command):
    plan = command(f"{TINY} --device cpu --devices 2 --optimizer sgd-momentum --paper --json")
    assert plan["paper"] and [plan["stages"][stage]["model_states"] / 30e6 for stage in "0123"] == [12, 8, 7, 6]
    stages = command(f"{TINY} --device v100 --devices 2 --offload-optimizer cpu --paper --json")["stages"]
    assert [stages[stage]["model_states"] / 30e6 for stage in "0123"] == [4, 4, 2, 1]
    assert "ZeRO paper" in " ".join(command(f"{TINY} --paper").split())


@pytest.mark.parametrize("parameters", TABLE_1)
def test_the_papers_table_1(parameters):
    workload = workload_of(parameters=int(parameters), layers=16)
    workload.paper_accounting = True
    assert workload.size == parameters
    for devices, row in zip((1, 4, 16, 64, 256, 1024), TABLE_1[parameters].split(","), strict=True):
        space = Space(workload, machine_of("v100", True, devices), {}, devices, 1)
        for stage, cell in enumerate(map(Decimal, row.split()), 1):
            [states] = model_states(space.setting({**PAPER, "stage": stage}))
            assert on_device(states) / 1e9 == pytest.approx(float(cell), abs=10.0 ** cell.as_tuple().exponent)


@pytest.mark.parametrize("tensor", TABLE_2)
def test_the_papers_table_2(command, tensor):
    flags = f"--devices {64 * tensor} --tensor-parallel {tensor} --memory 32GB --paper"
    stages = command(f"--parameters 1B --layers 4 {flags} --json")["stages"]
    assert [stages[stage]["max_parameters"] / 1e9 for stage in "0123"] == pytest.approx(TABLE_2[tensor], rel=0.025)


def test_the_papers_activations(command):
    line = "--layers 48 --width 1600 --sequence 1024 --micro-batch 32 --device v100 --activation-factor 12 --json"
    plan = command(line)
    assert plan["model"]["parameters"] == pytest.approx(1.5e9, rel=0.04)
    assert plan["activations"]["kept"] == pytest.approx(60e9, rel=0.03)
    assert plan["activations"]["recomputed"] == pytest.approx(8e9, rel=0.1)


def test_tensor_parallelism_collapses_across_the_papers_hosts_and_zero_does_not():
    workload = workload_of(1024, layers=4, width=8192)

    def speed(devices, tensor):
        space = Space(workload, machine_of("v100", True, devices), {}, 32 * devices // tensor, 32)
        step = estimate(space.setting({**PAPER, "stage": 2, "recompute": True, "tensor_parallel": tensor}))
        return space.batch_size / step.seconds / devices

    assert speed(32, 32) < speed(16, 16) / 4
    assert speed(400, 16) > 0.9 * speed(16, 16)
    assert speed(400, 1) > 0.9 * speed(16, 1)


def test_sizes_are_read_as_people_type_them():
    assert {parameter_count(each, "") for each in ("7.5B", "7.5b", "7.5e9", "7500M", "7,500,000,000", 7.5e9)} == {7.5e9}
    assert {byte_count(each, "") for each in ("80GB", "80 gb", "80G", "8e10", 80 * 10**9)} == {80e9}
    assert byte_count("80 GiB", "") == 80 * 2**30
    assert {byte_rate(each, "") for each in ("100GB/s", "800Gb/s", "800 Gbps", "800Gbit/s")} == {100e9}
    names = "H100", "NVIDIA A100-SXM4-40GB", "a100 80GB", "RTX 4090", "4090", "NVIDIA H100 PCIe", "a1000"
    assert list(map(known_as, names)) == ["h100", "a100-40gb", "a100", "rtx4090", "rtx4090", "h100-pcie", None]
    for wrong in "80", "1,5GB", "-1GB", "nan", "1e400", "80 GBs", "", True:
        with pytest.raises(ConfigError, match="such as 80GB"):
            byte_count(wrong, "memory")


@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        ("", "Give a model's name"),
        ("gpt2 --parameters 7B", "Leave one out"),
        ("--parameters 7.5", "such as 125M"),
        ("--parameters 7B --memory 80", "with its unit"),
        ("--parameters 7B --devices 0", "above 0"),
        ("--parameters 7B --device h1000", "h100-pcie, h200"),
        ("--parameters 7B --device 5090", "h100-pcie, h200"),
        ("--parameters 1M --layers 48 --width 1600", "far more than"),
        ("--parameters 1T --width 64", "up to 1024"),
        (f"{TINY} --devices 6 --tensor-parallel 4", "does not divide 6 devices"),
        (f"{TINY} --devices 8 --heads 6 --tensor-parallel 4", "6 attention heads"),
        (f"{TINY} --devices 8 --pipeline-parallel 4", "needs 4 blocks"),
        (f"{TINY} --stage 2 --offload-parameters cpu", "needs stage 3"),
        (f"{TINY} --paper --grad-precision fp32", "--grad-precision fp32 is given"),
        (f"{TINY} --optimizer lion", "adamw"),
        (f"{TINY} --device h100 --calibrate", "this machine"),
        (f"{TINY} --plot plan.docx", ".png"),
        ("./no/such/folder", "No model can be built"),
    ],
)
def test_bad_flags_are_refused_by_name(command, line, complaint):
    assert complaint in command(line, status=2)


def test_a_folder_is_planned_from_its_config_alone(command, tmp_path):
    config = transformers.LlamaConfig(
        hidden_size=256, intermediate_size=512, num_hidden_layers=2, num_attention_heads=4
    )
    config.save_pretrained(tmp_path / "my model")
    file = tmp_path / "my model/config.json"
    file.write_text(file.read_text(), encoding="utf-8-sig", newline="\r\n")  # as Notepad saves it
    folder = shlex.quote(str(tmp_path / "my model"))
    with torch.device("meta"):
        size = sum(parameter.numel() for parameter in transformers.LlamaForCausalLM(config).parameters())
    full, lora = (command(f"{folder} --device a100 --devices 2 {flags} --json") for flags in ("", "--lora 4"))
    assert full["model"]["parameters"] == full["model"]["trainable"] == size
    assert lora["model"]["trainable"] == lora["model"]["parameters"] - size == 2 * 4 * (4 * 512 + 3 * 768)
    assert lora["stages"]["0"]["optimizer"] == 12 * lora["model"]["trainable"]
    assert f"--model {folder} " in full["best"]["command"]


def test_the_table_has_bars_and_the_plot_is_drawn(command, tmp_path):
    text = command(f"{TINY} --devices 4 --memory '16 GiB' --plot {tmp_path}/plan.svg")
    assert all(part in text for part in ("17.2 GB", "█", "naught train --ranks 4", "naught.shard(", "simulated"))
    assert "<svg" in (tmp_path / "plan.svg").read_text()


def test_the_verdict_comes_first_and_one_device_gets_one_column(command):
    line = "--parameters 3B --layers 4 --device 4090 --host-memory 128GB --tokens 1B"
    text, best = command(line), command(f"{line} --json")["best"]
    assert text.startswith("It fits") and text.index("naught train") < text.index("Per device")
    assert "stage 3" in text and "stage 0" not in text and "1B tokens take" in text
    assert best["tokens_per_second"] == pytest.approx(4 * 1024 / best["seconds"])
    assert best["run_seconds"] == pytest.approx(1e9 / best["tokens_per_second"])
    assert best["mfu"] == pytest.approx(6 * 3e9 * best["tokens_per_second"] / 165e12, rel=0.02)
    assert command(f"{line} --memory 1GB").startswith("Nothing fits")


def test_small_products_and_fp32_reach_less_of_a_data_sheet():
    def flops(width, rows, half=True):
        space = Space(workload_of(512, layers=2, width=width, vocabulary=64), machine_of("h100", half), {}, rows, rows)
        costs = space.setting(PAPER).costs
        alone = dataclasses.replace(costs, moved=0, operators=0, attention=0)
        return costs.matmul[:-1].sum() / compute_seconds(alone, space.machine.speeds)[0][:-1].sum()

    assert flops(512, 16) < 0.8 * flops(8192, 16) and flops(8192, 1) < 0.8 * flops(8192, 16) < 989e12
    assert flops(8192, 16, half=False) < 67e12


def test_what_changes_the_arithmetic_changes_the_time(command):
    def seconds(flags):
        line = "--layers 2 --width 4096 --device h100 --sequence 8192 --micro-batch 1 --json"
        return command(f"{line} {flags}")["stages"]["3"]["seconds"]

    plain, head, attention = seconds(""), 6 * 8192 * 4096 * 50257, 2 * 3.5 * 2 * 8192**2 * 4096
    fp32, flash = 1 / 67e12 - 1 / 989e12, (1 / HOPPER.attention - 1 / HOPPER.flash_attention_3) / 989e12
    assert seconds("--keep-fp32 head") - plain == pytest.approx(head * fp32 / HOPPER.matmul, rel=0.05)
    assert plain - seconds("--attn-implementation flash_attention_3") == pytest.approx(attention * flash, rel=0.01)
    assert seconds("--compile") < plain < seconds("--state-precision bf16") < seconds("--state-precision int8")


def test_the_command_of_a_plan_trains_what_was_planned(command, tmp_path):
    saved(tmp_path, "llama")
    flags = "--optimizer muon --keep-fp32 norm lm_head --attn-implementation eager --compile"
    plan = command(f"{tmp_path} --device a100 {flags} --json")
    assert all(f"--{each.strip()}" in plan["best"]["command"] for each in flags.split("--"))
    adamw = command(f"{tmp_path} --device a100 --keep-fp32 norm lm_head --json")["stages"]["3"]
    assert plan["stages"]["3"]["optimizer"] < adamw["optimizer"]
    assert plan["stages"]["3"]["activations"] > adamw["activations"], "eager attention keeps its scores"


def test_a_model_with_flash_attention_is_traced_without_a_gpu(tmp_path):
    saved(tmp_path, "llama")
    model, sample = transformers.AutoModelForCausalLM.from_pretrained(tmp_path), torch.ones(1, 64, dtype=torch.long)
    sdpa = naught.plan(model, sample, device="h100", precision="bf16").best
    model.config._attn_implementation = "flash_attention_2"
    flash = naught.plan(model, sample, device="h100", precision="bf16").best
    assert flash.memory == sdpa.memory and flash.seconds < sdpa.seconds
    assert model.config._attn_implementation == "flash_attention_2"


def test_a_lossy_setting_is_offered_where_nothing_else_fits(command):
    line = "--parameters 3B --layers 4 --device 4090 --host-memory 52GB --micro-batch 1 --batch-size 1 --json"
    [remedy] = [each for each in command(line)["remedies"] if "changes the result" in each]
    assert command(f"{line} {remedy.removeprefix('It fits with ').partition(',')[0]}")["best"]["fits"]


def test_lora_counts_the_experts_adapters_as_naught_train_makes_them(command, tmp_path):
    saved(tmp_path, "mixtral", num_local_experts=3)
    trained = Pretrained(str(tmp_path), Options(model=str(tmp_path), data=["x"], lora=2)).module.named_parameters()
    sizes = {name: each.numel() for name, each in trained if each.requires_grad}
    assert any("experts" in name for name in sizes)
    assert command(f"{tmp_path} --device a100 --lora 2 --json")["model"]["trainable"] == sum(sizes.values())


def test_the_search_finds_what_trying_everything_would():
    workload = workload_of(2048, layers=8, width=4096)
    space = Space(workload, machine_of("a100", True, 8, per_host=4, memory="10GB"), PAPER, 16, None)
    everything = [
        estimate(space.setting({**PAPER, **mesh, "stage": stage, "recompute": again, "offload_optimizer": tier}, rows))
        for mesh in ({"tensor_parallel": t, "pipeline_parallel": p} for t in (1, 2, 4) for p in (1, 2))
        for stage in range(4)
        for again in (False, 0.5, True)
        for tier in (None, "cpu")
        for rows in (1, 2, 4)
    ]
    fitting, fastest = [each.seconds for each in everything if each.fits], space.fastest(3)
    assert min(each.seconds for each in everything) < min(fitting), "the memory must decide something"
    assert fastest[0].seconds <= min(fitting) and all(each.fits for each in fastest)
    assert [each.seconds for each in fastest] == sorted(each.seconds for each in fastest)


def test_the_search_takes_rounds_where_they_pay():
    workload, machine = workload_of(512, layers=8, width=4096), machine_of("a100", True, 2, per_host=1, memory="80GB")
    (best,), (plain,) = (
        Space(workload, machine.replace(network=1e9), PAPER | fixed, 32, 1).fastest(1)
        for fixed in ({"stage": 3, "pipeline_parallel": 1} | each for each in ({}, {"round_size": 1}))
    )
    assert best.config.round_size == 16 and best.sent == pytest.approx(plain.sent / 16)
    assert best.seconds < plain.seconds / 3 and best.memory.activations > 8 * plain.memory.activations
    assert Space(workload, machine.replace(devices=1), PAPER, 32, 1).fastest(1)[0].config.round_size is None


def test_the_search_splits_long_sequences_but_not_those_of_a_convolution(command, tmp_path):
    line = "--device a100 --devices 4 --sequence 65536 --batch-size 1 --tensor-parallel 1 --json"
    sizes = {"hidden_size": 512, "num_attention_heads": 4, "max_position_embeddings": 2**16, "tokenizer": False}
    saved(tmp_path / "llama", "llama", **sizes)
    saved(tmp_path / "lfm2", "lfm2", layer_types=["conv", "full_attention"], **sizes)
    best, hybrid = (command(f"{tmp_path / name} {line}")["best"] for name in ("llama", "lfm2"))
    assert best["config"]["sequence_parallel"] == 4 and "--sequence-parallel 4" in best["command"]
    assert "sequence_parallel" not in hybrid["config"]
    alone = command(f"{tmp_path / 'llama'} {line} --sequence-parallel 1 --pipeline-parallel 1")["best"]
    assert 3 < alone["seconds"] / best["seconds"] < 4 and alone["activations"] > 3 * best["activations"]


def test_the_search_deals_experts_unless_there_are_many_tokens(command, tmp_path):
    sizes = {"hidden_size": 1024, "intermediate_size": 2048, "num_local_experts": 16, "num_hidden_layers": 2}
    transformers.MixtralConfig(**sizes, vocab_size=64).save_pretrained(tmp_path)
    line = f"{tmp_path} --device 4090 --devices 4 --stage 3 --tensor-parallel 1 --pipeline-parallel 1 --json"
    few, many = (command(f"{line} --micro-batch {rows}") for rows in (1, 96))
    assert few["best"]["config"]["expert_parallel"] == 4 and few["best"]["sent"] < few["stages"]["3"]["sent"] / 4
    assert "expert_parallel" not in many["best"]["config"]
    active = few["model"]["parameters"] - 2 * 14 * 3 * 1024 * 2048
    assert few["best"]["mfu"] == pytest.approx(6 * active * few["best"]["tokens_per_second"] / 4 / 165e12, rel=0.1)
    assert "expert  " in command(f"{line.removesuffix('--json')} --micro-batch 1")


def test_what_is_said_to_fit_instead_does(command):
    line = "--parameters 3B --layers 6 --device t4 --memory 4GB --host-memory 8GB --micro-batch 1 --batch-size 1 --json"
    plan = command(line)
    assert plan["best"] is None and not plan["stages"]["3"]["fits"]
    said = " ".join(plan["remedies"])
    devices, memory = said.split("It fits on ")[1].split()[0], said.split("devices of ")[1].split(". ")[0]
    assert command(f"{line} --devices {devices}")["best"]["fits"]
    assert command(f"{line} --memory '{memory}'")["best"]["fits"]


def test_a_plan_for_any_module_leaves_it_untouched():
    layers = [torch.nn.Conv2d(3, 16, 3), torch.nn.BatchNorm2d(16), torch.nn.Dropout(), torch.nn.Flatten()]
    model = torch.nn.Sequential(*layers, torch.nn.Linear(16 * 30 * 30, 10)).eval()
    optimizer, images = torch.optim.SGD(model.parameters(), momentum=0.9), torch.ones(8, 3, 32, 32)
    before, state = {name: value.clone() for name, value in model.state_dict().items()}, torch.get_rng_state()
    plan = naught.plan(model, images, optimizer, device="h100", devices=2, precision="bf16")
    assert isinstance(plan, Plan) and plan.best.fits and plan.config.precision == "bf16" and "stage 3" in str(plan)
    assert plan.model_states[0] == pytest.approx(14 * plan.space.workload.size, rel=0.01)
    torch.testing.assert_close(model.state_dict(), before)
    assert not model.training and not optimizer.state and torch.equal(torch.get_rng_state(), state)
    with pytest.raises(ConfigError, match="cannot be traced"):
        naught.plan(model, torch.ones(8, 5))
    with pytest.raises(ConfigError, match="Did you mean 'recompute'"):
        naught.plan(model, images, recomput=True)


def test_help_imports_no_torch():
    code = "import sys, atexit; from naught.cli import main; atexit.register(lambda: print('torch' in sys.modules)); "
    done = subprocess.run([sys.executable, "-c", code + "main(['plan', '--help'])"], capture_output=True, text=True)
    assert "--parameters" in done.stdout and done.stdout.endswith("False\n")
