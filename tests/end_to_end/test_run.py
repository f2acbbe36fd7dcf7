"""`naught run` with scripts for DeepSpeed, its flags, and its failures."""

import pytest
import torch
from run_cases import PROGRAMS, naught_run, python, same, written

from naught import ConfigError
from naught.cli import main
from naught.cli.run import _split
from naught.run import launch_file

CONFIG = {"train_batch_size": 12, "gradient_accumulation_steps": 2, "gradient_clipping": 0}


def plain_weights():
    torch.manual_seed(0)
    x = torch.randn(4, 2, 3, 7)
    model = torch.nn.Sequential(torch.nn.Linear(7, 9), torch.nn.Tanh(), torch.nn.Linear(9, 1))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.1, eps=1e-2)
    for batch in x.view(2, 12, 7):
        model(batch).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    return model.state_dict()


@pytest.mark.parametrize("how", ["cpu", "cuda", "torchrun"])
def test_a_deepspeed_script_trains_like_one_process_and_flags_replace_its_config(tmp_path, how):
    config = written(tmp_path / "ds.json", CONFIG | {"zero_optimization": {"stage": 1}})
    words = ["--stage", 3, "--recompute", PROGRAMS / "for_deepspeed.py", "--deepspeed_config", config, "--output", "w"]
    if how == "torchrun":
        torchrun = ["-m", "torch.distributed.run", "--nproc-per-node", 2, "--rdzv-backend", "c10d"]
        said = python(
            tmp_path,
            *torchrun,
            "--rdzv-endpoint",
            "127.0.0.1:0",
            "--local-addr",
            "127.0.0.1",
            "-m",
            "naught",
            "run",
            *words,
        )
    else:
        said = naught_run(tmp_path, "--ranks", 2, *words, device=how)
    where = "2 GPUs" if how == "cuda" else "2 CPU ranks"
    assert said.count(f"naught: sharding Sequential (82 parameters) over {where}: stage 3, recompute\n") == 1, said
    same(torch.load(tmp_path / "w", weights_only=True), plain_weights())


NAMES = """
import subprocess, sys, pytest
import deepspeed, deepspeed.comm as dist, deepspeed.runtime.zero.partition_parameters
from deepspeed.runtime.pipe.module import PipelineModule
assert dist.ReduceOp and deepspeed.runtime.zero.Init is deepspeed.zero.Init
assert not hasattr(deepspeed.zero, "TiledLinear")
with pytest.raises(RuntimeError, match="no counterpart of DeepSpeed's PipelineModule.*pipeline_parallel"):
    PipelineModule([])
with pytest.raises(ImportError, match="runs on naught.*no deepspeed.ops.transformer. naught compiles nothing"):
    import deepspeed.ops.transformer.inference
with pytest.raises(ImportError, match="no deepspeed.utils.safe_get_ful_grad. Did you mean safe_get_full_grad"):
    from deepspeed.utils import safe_get_ful_grad
with pytest.raises(AttributeError, match="no deepspeed.module_inject. Set tensor_parallel"):
    deepspeed.module_inject
child = "from deepspeed.utils import RepeatingLoader; print(RepeatingLoader.__module__)"
print(sys.argv[1:], __name__, subprocess.check_output([sys.executable, "-c", child], text=True))
"""


def test_missing_names_say_what_to_use_and_a_program_that_shards_nothing_is_warned(tmp_path):
    written(tmp_path / "names.py", NAMES)
    said = naught_run(tmp_path, "-m", "names", "--stage", "-h")
    assert "['--stage', '-h'] __main__ naught.integrations.deepspeed.dataloader" in said
    assert said.count("warning: The program ended without sharding anything.") == 1


FAILS = """
import os, pathlib, deepspeed
deepspeed.init_distributed()
if os.environ["RANK"] == "1":
    open("absent.txt")
deepspeed.comm.barrier()
"""


def test_a_failure_is_told_once_with_the_programs_own_line_after_its_restarts(tmp_path):
    said = naught_run(tmp_path, "--ranks", 2, "--max-restarts", 1, written(tmp_path / "fails.py", FAILS), status=1)
    before, after = said.split("error: Rank 1 failed:")
    assert "Restart 1 of 1, from the program's first line, on 2 ranks" in before
    assert after.count("Traceback") == 1 and 'open("absent.txt")' in after and "runpy" not in after


@pytest.mark.parametrize(
    ("own", "program"),
    [
        ("--recompute", "a.py --ranks 3"),
        ("--units A B --ranks=2", "train -m x"),
        ("--units A B", "a.py b.py"),
        ("--stage 2", "-m a.b -- c"),
        ("--config-file a.yaml", "train"),
    ],
)
def test_the_programs_words_are_its_own(own, program):
    assert _split(f"{own} {program}".split()) == (own.split(), program.split())


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "needs a program"),
        (["trl.scripts.sft"], "For a module, write -m trl.scripts.sft."),
        (["--stag", "3", __file__], "Did you mean --stage?"),
        (["--ranks", "0", __file__], "--ranks must be 1 or more"),
        (["--stage", "2", "--offload-parameters", "cpu", __file__], "--offload-parameters cpu needs stage 3"),
        (["--ranks", "3", "--tensor-parallel", "2", __file__], "--tensor-parallel 2"),
    ],
)
def test_a_bad_command_is_refused_before_any_rank_starts(capsys, words, message):
    assert main(["run", *words]) == 2 and message in capsys.readouterr().err


def test_a_launch_file_means_the_same_however_it_was_saved(tmp_path):
    text = "distributed_type: DEEPSPEED\nmixed_precision: no\nnum_processes: '2'\ngpu_ids: 0, 1\ndeepspeed_config:\n"
    text += "  zero_stage: 3  # a comment\n  deepspeed_config_file: null\n"
    variables = {
        "ACCELERATE_USE_DEEPSPEED": "true",
        "ACCELERATE_DEEPSPEED_ZERO_STAGE": "3",
        "CUDA_VISIBLE_DEVICES": "0,1",
    }
    json = '{\n\t"distributed_type": "DEEPSPEED", "num_processes": 2, "gpu_ids": [0, 1],\n'
    json += '\t"deepspeed_config": {"zero_stage": 3}}'
    for data in text.encode(), text.replace("\n", "\r\n").encode("utf-8-sig"), text.encode("utf-16"), json.encode():
        (tmp_path / "file").write_bytes(data)
        assert launch_file.read(tmp_path / "file") == launch_file.LaunchFile(variables, ranks=2)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"zero_optimization": {}}', "goes after the script"),
        ("distributed_type: [", "neither YAML nor JSON"),
        ("distributed_type: XLA", "not one of DEEPSPEED"),
        ("distributed_type: FSDP\nnum_process: 2", "Did you mean num_processes"),
        ("distributed_type: FSDP\nnum_processes: many", "must be a whole number"),
        ("distributed_type: FSDP\nparallelism_config: {parallelism_config_cp_size: 2}", "cannot honour"),
        ("distributed_type: DEEPSPEED\ndeepspeed_config: ds.json", "must be a section"),
    ],
)
def test_a_launch_file_that_cannot_work_is_refused(tmp_path, text, message):
    with pytest.raises(ConfigError, match=message):
        launch_file.read(written(tmp_path / "file", text))
