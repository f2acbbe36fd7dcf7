"""TRL's online, preference, reward and distillation trainers on naught, against the stock ones in one process."""

import contextlib
import dataclasses
from unittest import mock

import datasets
import pytest
import torch
import torch.distributed as dist
import transformers
import trl
from harness.models import VOCABULARY
from test_trainer import COLLECTIVE, arguments, model_of, outcome, table, tokenizer
from trainer_cases import alone, on, same

from naught.integrations.transformers import TrainerMixin

pytestmark = pytest.mark.slow


@contextlib.contextmanager
def sampling_by_row(copies):
    """A row's dice depend on its place in the global batch, not on its rank. Later rows end later, and so do ranks."""
    count, generate = {"calls": 0, "tokens": 0}, transformers.GenerationMixin.generate

    def counted(*args, **kwargs):
        count.update(calls=count["calls"] + 1, tokens=0)
        return generate(*args, **kwargs)

    def draw(probabilities, num_samples):
        count["tokens"] += 1
        first, picks = len(probabilities) * (dist.get_rank() // copies if dist.is_initialized() else 0), []
        for row, each in enumerate(probabilities, first):
            dice = torch.Generator().manual_seed(hash((row, *count.values())) % 2**31)
            best = 3 + (each[3:] / torch.empty(VOCABULARY - 3).exponential_(generator=dice)).argmax().item()
            picks.append([2 if count["tokens"] > row + 1 else best])
        return torch.tensor(picks)

    with mock.patch.object(transformers.GenerationMixin, "generate", counted), mock.patch("torch.multinomial", draw):
        yield


def mean_token(completion_ids, **_):
    return [sum(ids) / len(ids) / VOCABULARY for ids in completion_ids]


def trained(folder, name, ours, copies=1):
    model, given, options = model_of(eos_token_id=2), {}, {}
    if name in ("GRPO", "RLOO"):
        model = transformers.AutoModelForCausalLM.from_pretrained(folder / "base")  # TRL loads the reference from there
        given = {"train_dataset": table(prompt=0), "reward_funcs": mean_token}
        options = {"num_generations": 2, "max_completion_length": 10, "beta": 0.1}
    elif name == "Distillation":
        given = {"train_dataset": table(prompt=0), "teacher_model": model_of(1)}
        options = {"max_completion_length": 10}
    elif name == "KTO":
        data = table(prompt=0, completion=1).to_dict() | {"label": [index % 3 > 0 for index in range(16)]}
        given = {"train_dataset": datasets.Dataset.from_dict(data), "ref_model": model_of(1)}
        options = {"loss_type": "apo_zero_unpaired"}  # the default pairs rows within each rank's batch
    else:
        model = transformers.LlamaForSequenceClassification(model_of(num_labels=1).config)
        given = {"train_dataset": table(chosen=1, rejected=2)}
    config = dataclasses.replace(COLLECTIVE, sequence_parallel=copies)
    kind, own = getattr(trl, f"{name}Trainer"), {"naught": config} if ours else {}
    kind = type(kind.__name__, (TrainerMixin, kind), {}) if ours else kind
    rows = 8 // (2 if ours else 1)
    options |= {"max_steps": 3, "gradient_accumulation_steps": 1, "per_device_train_batch_size": rows}
    args = arguments(folder, getattr(trl, f"{name}Config"), learning_rate=0.1, **options)
    trainer = kind(model, args=args, processing_class=tokenizer(), **given, **own)
    with sampling_by_row(copies):
        trainer.train()
    return outcome(trainer)


@pytest.mark.parametrize("name", ["GRPO", "RLOO", "KTO", "Reward", "Distillation"])
def test_losses_norms_and_weights_are_the_stock_trainers(ranks, tmp_path, name):
    model_of(eos_token_id=2).save_pretrained(tmp_path / "base")
    expected = alone(trained, tmp_path, name, False)
    assert expected["grad_norm"].min() > 0
    for seen in on(ranks(2), trained, tmp_path, name, True):
        same(seen, expected)


@pytest.mark.parametrize("name", ["GRPO", "RLOO", "Reward", "Distillation"])
def test_two_sequence_groups_follow_the_stock_trainer(ranks, tmp_path, name):
    model_of(eos_token_id=2).save_pretrained(tmp_path / "base")
    expected = alone(trained, tmp_path, name, False)
    for seen in on(ranks(4), trained, tmp_path, name, True, 2):
        same(seen, expected)
