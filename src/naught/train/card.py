"""The model card of an export: what was trained, on what, and how."""

from __future__ import annotations

import os

import yaml

import naught
from naught.console.progress import counted
from naught.train.data.files import HUB
from naught.train.job import Job


def model_card(job: Job, adapter: bool, step: int, held_out_loss: float | None) -> str:
    """It names files without their folders, since a card is made to be published."""
    options, local = job.options, os.path.isdir(job.options.model or "")
    base = os.path.basename(os.path.abspath(options.model)) if options.model and local else options.model
    on_hub = [
        name.removeprefix(HUB).partition("@")[0].partition(":")[0] for name in options.data if name.startswith(HUB)
    ]
    header = {
        "base_model": None if local else base,
        "library_name": base and ("peft" if adapter else "transformers"),
        "pipeline_tag": "text-generation",
        "datasets": on_hub,
        "tags": ["naught", *["lora"] * bool(options.lora)],
    }
    data = (name if name.startswith(HUB) else os.path.basename(os.path.abspath(name)) for name in options.data)
    lora = f"{'DoRA' if options.dora else 'LoRA'} of rank {options.lora}" + ", merged" * (not adapter)
    facts = {
        "Trained": lora if options.lora else "all weights",
        "Data": f"{', '.join(data) or 'the standard library of Python'}: {counted(job.tokens.count, 'token')}",
        "Steps": f"{step:,} of {job.batch_size} x up to {job.sequence:,} tokens" + ", packed" * options.pack,
        "Optimizer": f"{job.optimizer.name if job.optimizer else options.optimizer}, peak rate {job.lr:.3g}",
        "Precision": options.config().precision,
        "Held-out loss": held_out_loss and f"{held_out_loss:.4f}",
    }
    what = f"A fine-tune of {base}" if base else "A small GPT over bytes"
    return "\n".join(
        [
            "---\n" + yaml.safe_dump({key: value for key, value in header.items() if value}) + "---\n",
            f"# {os.path.basename(os.path.abspath(job.output))}\n",
            f"{what}, made with naught {naught.__version__}.\n",
            "| | |\n|---|---|",
            *(f"| {name} | {value} |" for name, value in facts.items() if value),
            "\n",
        ]
    )
