"""Unchanged programs for other libraries under `naught run`, against the same programs in one plain process."""

import importlib.util
import json
import os
import subprocess
import sys

import pytest
import torch
import transformers
from run_cases import AUTO, PROGRAMS, STAGE_3, naught_run, python, same, save_model, trainer_flags, weights, written

import naught

slow = pytest.mark.slow
SGD = {"type": "SGD", "params": {"lr": 0.1}}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("base"))


@pytest.fixture(scope="module")
def stock_trainer(base, tmp_path_factory):
    python(folder := tmp_path_factory.mktemp("stock"), PROGRAMS / "for_trainer.py", base, *trainer_flags("out", 1))
    return weights(folder / "out")


FSDP = "distributed_type: FSDP\nnum_processes: 2\nfsdp_config:\n  fsdp_cpu_ram_efficient_loading: true\n"


@pytest.mark.parametrize(
    ("ours", "theirs", "stage", "device"),
    [
        ("--ranks 2", "--deepspeed ds.json", 3, "cuda"),
        ("--ranks 2 --stage 2", "", 2, "cpu"),
        pytest.param("--ranks 2", "", 3, "cpu", marks=slow),
        pytest.param("--config-file fsdp.yaml", "", 3, "cpu", marks=slow),
        pytest.param("--ranks 2 --stage 1", "--deepspeed ds.json", 1, "cpu", marks=slow),
    ],
)
def test_a_trainer_script_gives_the_stock_model(tmp_path, base, stock_trainer, ours, theirs, stage, device):
    written(tmp_path / "ds.json", STAGE_3), written(tmp_path / "fsdp.yaml", FSDP)
    program = PROGRAMS / "for_trainer.py", base, *trainer_flags("out", 2), *theirs.split()
    said = naught_run(tmp_path, *ours.split(), *program, device=device)
    assert f": stage {stage}\n" in said and f"weights: {'Deferred' if stage == 3 else 'Parameter'}" in said, said
    same(weights(tmp_path / "out"), stock_trainer)


@slow
def test_a_trainer_script_shares_its_sequences_when_the_flag_says_so(tmp_path, base, stock_trainer):
    program = PROGRAMS / "for_trainer.py", base, *trainer_flags("out", 1)
    naught_run(tmp_path, "--ranks", 2, "--sequence-parallel", 2, *program)
    same(weights(tmp_path / "out"), stock_trainer)


@slow
def test_a_script_that_announces_stage_3_loads_deferred_in_processes_that_have_imported_nothing(tmp_path, base):
    command = [sys.executable, "-m", "naught", "run", "--ranks", "2", PROGRAMS / "for_rlhf.py", base, tmp_path]
    done = subprocess.run(command, env=os.environ | {"HF_HUB_OFFLINE": "1"}, capture_output=True, text=True)
    assert done.returncode == 0 and done.stdout.split() == ["Parameter", "Deferred", "Deferred"], done.stderr
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_pretrained(base)
    model.resize_token_embeddings(40)
    model(ids := torch.arange(40).view(4, 10), labels=ids).loss.backward()
    torch.optim.SGD(model.parameters(), lr=0.1).step()
    same(torch.load(tmp_path / "pytorch_model.bin", weights_only=True), model.state_dict())


def trl_data(folder, script):
    texts = [f"{a} {b} {c}" for a in ("the", "a") for b in ("cat", "dog") for c in ("sat", "ran", "sat on", "ran on")]
    record = {
        "sft": lambda text: {"text": f"{text} the mat"},
        "dpo": lambda text: {"prompt": text, "chosen": " the mat", "rejected": " a dog ran"},
        "grpo": lambda text: {"prompt": text},
    }[script]
    return written(folder / "data" / "train.jsonl", "\n".join(json.dumps(record(text)) for text in texts)).parent


@pytest.mark.parametrize(
    ("script", "device"),
    [
        pytest.param(script, device, marks=() if (script, device) == ("sft", "cpu") else slow)
        for script in ("sft", "dpo", "grpo")
        for device in ("cpu", "cuda")
    ],
)
def test_trls_own_scripts_end_in_a_model_that_loads(tmp_path, base, script, device):
    program = [
        "-m",
        f"trl.scripts.{script}",
        "--model_name_or_path",
        base,
        "--dataset_name",
        trl_data(tmp_path, script),
    ]
    if script == "grpo":
        written(tmp_path / "rewards.py", "def length(completions, **_): return [len(each) for each in completions]")
        program += ["--reward_funcs", "rewards.length", "--num_generations", 2, "--max_completion_length", 4]
    config = written(tmp_path / "ds.json", STAGE_3)
    said = naught_run(tmp_path, "--ranks", 2, *program, *trainer_flags("out", 2), "--deepspeed", config, device=device)
    assert "naught: sharding LlamaForCausalLM" in said
    trained = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out").state_dict()
    assert 1e-3 < (trained["lm_head.weight"] - weights(base)["lm_head.weight"]).abs().max() < 1
    if script != "grpo":  # whose ranks draw other samples than one process
        python(tmp_path, *program, *trainer_flags("stock", 1))
        same(trained, weights(tmp_path / "stock"))


def plain_regression(clip=None):
    torch.manual_seed(0)
    data = torch.randn(16, 7)
    model = torch.nn.Sequential(torch.nn.Linear(7, 9), torch.nn.Tanh(), torch.nn.Linear(9, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for batch in data.split(4):
        model(batch).square().mean().backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), clip or torch.inf)
        optimizer.step()
        optimizer.zero_grad()
    return model.state_dict()


@pytest.mark.parametrize("asks", ["plugin", pytest.param("file", marks=slow), pytest.param("nothing", marks=slow)])
def test_an_accelerate_loop_trains_like_one_process(tmp_path, asks):
    config = {"zero_optimization": {"stage": 2}, "optimizer": SGD, "gradient_clipping": 0.05}
    written(tmp_path / "ds.json", AUTO | config)
    written(tmp_path / "launch.yaml", "distributed_type: DEEPSPEED\ndeepspeed_config: {deepspeed_config_file: ds.json}")
    ours = ["--config_file", "launch.yaml"] * (asks == "file")
    said = naught_run(
        tmp_path, "--ranks", 2, *ours, PROGRAMS / "for_accelerate.py", "out", *["ds.json"] * (asks == "plugin")
    )
    assert f": stage {3 if asks == 'nothing' else 2}\n" in said
    same(weights(tmp_path / "out"), plain_regression(None if asks == "nothing" else 0.05))


@pytest.mark.parametrize(
    ("strategy", "stage", "device"),
    [
        ("deepspeed_stage_3", 3, "cpu"),
        pytest.param("deepspeed_stage_3", 3, "cuda", marks=slow),
        pytest.param("ds.json", 1, "cpu", marks=slow),
        pytest.param("auto", 3, "cpu", marks=slow),
        pytest.param("fsdp", 3, "cpu", marks=slow),
    ],
)
def test_a_lightning_program_trains_like_one_process(tmp_path, strategy, stage, device):
    written(tmp_path / "ds.json", {"zero_optimization": {"stage": 1}, "optimizer": SGD, "gradient_clipping": 0.05})
    said = naught_run(tmp_path, "--ranks", 2, PROGRAMS / "for_lightning.py", "out", strategy, device=device)
    assert f": stage {stage}\n" in said
    net = torch.nn.Sequential(torch.nn.Linear(7, 9), torch.nn.Tanh(), torch.nn.Linear(9, 1))
    naught.load(tmp_path / "out", torch.nn.ModuleDict({"net": net}))
    same(net.state_dict(), plain_regression(0.05 if strategy == "ds.json" else None))


@slow
@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_sentence_transformers_saves_the_stock_model(tmp_path, device):
    library = pytest.importorskip("sentence_transformers")
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.BertConfig(vocab_size=16, hidden_dropout_prob=0, attention_probs_dropout_prob=0, **sizes)
    program = PROGRAMS / "for_sentence_transformers.py", save_model(tmp_path / "base", transformers.BertModel(config))
    flags = *trainer_flags("out", 2), "--deepspeed", written(tmp_path / "ds.json", STAGE_3)
    assert "naught: sharding" in naught_run(tmp_path, "--ranks", 2, *program, *flags, device=device)
    python(tmp_path, *program, *trainer_flags("stock", 1))
    same(*(library.SentenceTransformer(str(tmp_path / name)).state_dict() for name in ("out", "stock")))


@slow
@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_ms_swift_fine_tunes_with_its_own_config_for_zero_3(tmp_path, base, device):
    """It needs older releases of transformers and TRL, so run this in an environment of its own."""
    if importlib.util.find_spec("swift") is None:
        pytest.skip("ms-swift is not installed")
    turns = [{"role": "user", "content": "the cat sat"}, {"role": "assistant", "content": "on the mat"}]
    data = written(tmp_path / "data.jsonl", "\n".join([json.dumps({"messages": turns})] * 16))
    flags = "--model_type llama --template dummy --tuner_type full --torch_dtype float32 --deepspeed zero3"
    flags += " --check_model false --use_hf true --add_version false --dataloader_num_workers 0"
    program = ["-m", "swift.cli.sft", "--model", base, "--dataset", data, *flags.split(), *trainer_flags("out", 2)]
    said = naught_run(tmp_path, "--ranks", 2, *program, "--save_strategy", "steps", "--save_steps", 2, device=device)
    assert "naught: sharding LlamaForCausalLM" in said
    trained = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out" / "checkpoint-2").state_dict()
    assert 1e-3 < (trained["lm_head.weight"] - weights(base)["lm_head.weight"]).abs().max() < 1
