"""Runs programs under `naught run`, and as they are in one plain process."""

import importlib
import json
import os
import sys
from pathlib import Path

import huggingface_hub.constants
import safetensors.torch
import tokenizers
import torch
import transformers
import virtual_gpu
from harness.forking import need_virtual_gpu, run_python
from harness.models import llama

os.environ.setdefault("HF_UPDATE_DOWNLOAD_COUNTS", "0")  # datasets reads it at its import, which forked ranks share

PROGRAMS = Path(__file__).parents[1] / "scripts" / "programs"
WORDS = "<pad> <eos> <unk> the a cat dog sat ran on mat user assistant".split()  # noqa: SIM905
AUTO = {"train_batch_size": "auto", "train_micro_batch_size_per_gpu": "auto", "gradient_accumulation_steps": "auto"}
STAGE_3 = AUTO | {"zero_optimization": {"stage": 3}, "gradient_clipping": "auto", "bf16": {"enabled": "auto"}}


def as_if_imported_inside_the_job():
    """accelerate exports these only if it finds DeepSpeed, which the harness hid when it imported accelerate."""
    huggingface_hub.constants.HF_HUB_OFFLINE = True  # it has read the environment already
    if "accelerate.utils" in sys.modules:
        source = importlib.import_module("accelerate.utils.deepspeed")
        names = [name for name in vars(source) if "DeepSpeed" in name or "Dummy" in name or name.startswith("get_")]
        vars(sys.modules["accelerate.utils"]).update({name: getattr(source, name) for name in names})


def python(folder, *words, device="cpu", status=0):
    """Return all that the command prints."""
    offline = {"CI": "1", "HF_HUB_OFFLINE": "1", "HF_DATASETS_CACHE": str(folder / "cache"), "OMP_NUM_THREADS": "1"}
    offline |= {"USE_HUB_KERNELS": "0", "MODELSCOPE_CACHE": str(folder / "cache")}
    options = {"cwd": folder, "prepare": as_if_imported_inside_the_job}
    if device == "cuda":
        need_virtual_gpu()
        with virtual_gpu.session(gpus=2) as session:
            done = run_python(*words, env=session.environment | offline, **options)
    else:
        done = run_python(*words, env=os.environ | offline, **options)
    assert done.returncode == status, done.stdout + done.stderr
    return done.stdout + done.stderr


def naught_run(folder, *words, **options):
    return python(folder, "-m", "naught", "run", *words, **options)


def written(path, value):
    path.parent.mkdir(exist_ok=True)
    path.write_text(value if isinstance(value, str) else json.dumps(value))
    return path


def save_model(folder, model=None):
    """A tiny Llama, unless another is given, with a tokenizer."""
    torch.manual_seed(0)
    (model or llama(2, pad_token_id=0, eos_token_id=1, bos_token_id=None, initializer_range=0.2)).save_pretrained(
        folder
    )
    inner = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: n for n, word in enumerate(WORDS)}, "<unk>"))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    special = {"pad_token": "<pad>", "eos_token": "<eos>", "unk_token": "<unk>"}
    transformers.PreTrainedTokenizerFast(tokenizer_object=inner, **special).save_pretrained(folder)
    return folder


def trainer_flags(output, ranks):
    """A step takes 8 examples, however many ranks there are."""
    flags = {"output_dir": output, "per_device_train_batch_size": 4 // ranks, "gradient_accumulation_steps": 2}
    flags |= {"optim": "sgd", "learning_rate": 0.3, "max_steps": 2, "bf16": False, "disable_tqdm": True}
    flags |= {"save_strategy": "no", "report_to": "none", "dataloader_pin_memory": False}
    return [word for name, value in flags.items() for word in (f"--{name}", str(value))]


def weights(folder):
    return safetensors.torch.load_file(folder / "model.safetensors")


def same(seen, expected):
    torch.testing.assert_close(dict(seen), dict(expected), rtol=1e-5, atol=1e-5)
