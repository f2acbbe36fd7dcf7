"""`naught train --lora --base-precision`, against transformers, bitsandbytes and peft in one process."""

from pathlib import Path

import pytest
import torch
import transformers
from test_train_pretrained import fine_tuning, saved
from train_cases import metrics, prepare, run_job, sgd, train

import naught
from naught.checkpoint.summary import inspect
from naught.planning.command import plan_for
from naught.train.data.batches import SampleOrder, Sequences

bitsandbytes, peft = pytest.importorskip("bitsandbytes"), pytest.importorskip("peft")


def test_qlora_resumes_from_a_checkpoint_of_the_adapter_and_equals_the_stock_libraries(tmp_path, ranks):
    base = saved(tmp_path / "base")
    given = fine_tuning(tmp_path, lora=2, base_precision="nf4", deepspeed=sgd(tmp_path), steps=3, held_out=0)
    job = prepare(given | {"transport": "collective"}, 2)
    ranks(2).run(lambda rank: run_job(job, stop_after=1))
    (checkpoint,) = (tmp_path / "run/checkpoints").iterdir()
    assert all("lora_" in tensor.name for tensor in inspect(checkpoint).tensors)
    assert job.shape.parameters - job.shape.trained == base.num_parameters()

    resuming = {"resume": True, "output": given["output"]}
    with pytest.raises(naught.ConfigError, match="--base-precision is int8, but the run in .* has nf4"):
        prepare(resuming | {"base_precision": "int8"})
    saved(tmp_path / "other", initializer_range=0.2)
    with pytest.raises(naught.CheckpointError, match=f"has another base: .* Build the model from {tmp_path}/base"):
        train(resuming | {"model": str(tmp_path / "other")})
    train(resuming | {"model": given["model"]})

    config = transformers.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True
    )
    plain = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base", quantization_config=config)
    torch.manual_seed(0)
    plain = peft.get_peft_model(plain, peft.LoraConfig(r=2, lora_alpha=4, target_modules="all-linear")).train()
    sequences = Sequences(Path(job.output) / "tokens", job.tokens, job.sequence)
    optimizer, order, losses = torch.optim.SGD(plain.parameters(), lr=0.1), SampleOrder(len(sequences), 0, 0), []
    for step in range(3):
        batch = sequences.batch(order.take(step * job.batch_size, job.batch_size))
        loss = torch.nn.functional.cross_entropy(plain(batch.inputs).logits.flatten(0, 1), batch.labels.flatten())
        loss.backward()
        losses.append(loss.item())
        optimizer.step()
        optimizer.zero_grad()
    assert metrics(given) == pytest.approx(losses, abs=1e-5)
    exported = peft.load_peft_weights(str(tmp_path / "run/model"))
    torch.testing.assert_close(exported, peft.get_peft_model_state_dict(plain), rtol=1e-5, atol=1e-5)


def test_dora_on_a_quantized_base_is_refused_before_any_rank_starts(tmp_path):
    saved(tmp_path / "base")
    with pytest.raises(naught.ConfigError, match="--dora reads the base weights"):
        prepare(fine_tuning(tmp_path, lora=2, base_precision="nf4", dora=True))


def test_the_plan_counts_the_packed_bytes(tmp_path):
    sizes = {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 2, "vocab_size": 256}
    transformers.LlamaConfig(**sizes).save_pretrained(tmp_path)
    given = {"model": str(tmp_path), "device": "h100", "devices": 1, "lora": 1, "stage": 3, "micro_batch": 1}
    full, packed = (plan_for(given | extra).stages[3] for extra in ({}, {"base_precision": "nf4"}))
    assert packed.memory.parameters / full.memory.parameters == pytest.approx(0.516 / 2, abs=0.005)
    assert packed.seconds > full.seconds
