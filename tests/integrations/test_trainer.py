"""transformers' Trainer and TRL's trainers on naught, against the stock ones in one process on the same batches."""

import dataclasses
import functools
import json
import re
import types
import warnings
from pathlib import Path

import datasets
import peft
import pytest
import safetensors.torch
import tokenizers
import torch
import transformers
import trl
from harness import every_device
from harness.models import VOCABULARY, llama
from trainer_cases import alone, example, launched, on, same, size, without_unpickling

import naught
from naught import Config
from naught.integrations import releases
from naught.integrations.transformers import ArgumentsMixin, Trainer, TrainerMixin, TrainingArguments

COLLECTIVE = Config(transport="collective")
FIGURES = ("loss", "grad_norm", "learning_rate", "eval_loss")


def model_of(seed=0, **overrides):
    torch.manual_seed(seed)
    return llama(2, pad_token_id=0, initializer_range=0.2, **overrides)


def texts(count=32, seed=0):
    """Of unequal lengths, so that a mean of the micro-batches' means would differ."""
    generator = torch.Generator().manual_seed(seed)
    lengths = torch.randint(3, 12, (count,), generator=generator).tolist()
    return [torch.randint(3, VOCABULARY, (length,), generator=generator).tolist() for length in lengths]


def records(count=32, seed=0):
    return [{"input_ids": ids, "labels": ids} for ids in texts(count, seed)]


def collate(examples):
    def padded(key, value):
        return torch.nn.utils.rnn.pad_sequence([torch.tensor(each[key]) for each in examples], True, value)

    ids = padded("input_ids", 0)
    return {"input_ids": ids, "attention_mask": (ids != 0).long(), "labels": padded("labels", -100)}


def arguments(folder, kind=TrainingArguments, data_ranks=None, **changes):
    """A step takes 8 examples, however many ranks there are."""
    each = 4 // (data_ranks or size())
    common = {"optim": "sgd", "learning_rate": 0.3, "max_steps": 4, "logging_steps": 1, "save_strategy": "no"}
    common |= {"per_device_train_batch_size": each, "per_device_eval_batch_size": each, "bf16": False}
    common |= {"gradient_accumulation_steps": 2, "disable_tqdm": True, "dataloader_pin_memory": False}
    return kind(str(folder), **common | changes)


def trainer_of(folder, config, model=None, callbacks=None, **changes):
    """The stock Trainer if `config` is None."""
    model, data = model or model_of(), {"train_dataset": records(), "eval_dataset": records(8, 1)}
    if config is None:
        args = arguments(folder, transformers.TrainingArguments, **changes)
        return transformers.Trainer(model, args, collate, callbacks=callbacks, **data)
    return Trainer(model, arguments(folder, **changes), collate, callbacks=callbacks, naught=config, **data)


def outcome(trainer, figures=FIGURES):
    history = trainer.state.log_history
    logged = {key: [entry[key] for entry in history if key in entry] for key in figures}
    sharded = isinstance(trainer, TrainerMixin)
    weights = naught.full_state_dict(trainer.model) if sharded else trainer.model.state_dict()
    return {key: torch.tensor(values) for key, values in logged.items()} | dict(weights)


def trained(folder, config, resume=None, **changes):
    trainer = trainer_of(folder, config, **changes)
    with without_unpickling():
        trainer.train(resume)
    return outcome(trainer)


ADAM = {"optim": "adamw_torch", "learning_rate": 0.01, "adam_epsilon": 1e-2, "weight_decay": 0.1, "warmup_steps": 2}


@pytest.mark.parametrize(
    ("config", "changes"),
    [
        (Config(), {"max_grad_norm": 0}),
        (COLLECTIVE, {"max_grad_norm": 0.5, "activation_checkpointing": True}),
        (Config(stage=1), ADAM | {"max_steps": 6, "label_smoothing_factor": 0.1}),
        (Config(tensor_parallel=2), {"data_ranks": 1}),
        (Config(sequence_parallel=2), {"data_ranks": 1}),
        (Config(transport="collective", round_size=2), {"max_grad_norm": 0.5}),
    ],
)
@every_device
def test_losses_norms_and_weights_are_the_stock_trainers(ranks, tmp_path, config, changes):
    changes = changes | {"eval_strategy": "steps", "eval_steps": 2}
    expected = alone(trained, tmp_path, None, **changes)
    assert len(expected["eval_loss"]) >= 2 and expected["grad_norm"].min() > 0.5
    for seen in on(ranks(2), trained, tmp_path, config, **changes):
        same(seen, expected)


def test_a_run_resumes_on_another_number_of_ranks_and_unpickles_nothing(ranks, tmp_path):
    options = ADAM | {"max_steps": 6, "save_strategy": "steps", "save_steps": 3}
    expected = alone(trained, tmp_path / "stock", None, **options)
    on(ranks(2), trained, tmp_path / "two", COLLECTIVE, **options)
    same(alone(trained, tmp_path / "one", Config(), tmp_path / "two/checkpoint-3", **options), expected)
    alone(trained, tmp_path / "one", Config(stage=1), **options)
    (tmp_path / "one/checkpoint-6/trainer_state.json").unlink()  # as if the job had died while saving
    for seen in on(ranks(2), trained, tmp_path / "one", Config(), True, **options):
        same(seen, expected)
    with pytest.warns(naught.NaughtWarning, match="8 examples a step, and this run takes 4"):
        alone(trained, tmp_path, Config(), tmp_path / "two/checkpoint-3", gradient_accumulation_steps=1, **options)
    with pytest.raises(naught.CheckpointError, match="another trainer"):
        alone(trained, tmp_path, Config(), tmp_path / "stock/checkpoint-3", **options)
    with pytest.raises(naught.CheckpointError, match="Did you mean .*checkpoint-6"):
        alone(trained, tmp_path, Config(), tmp_path / "two", **options)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("package", "changes"),
    [
        ("schedulefree", {"optim": "schedule_free_sgd", "save_strategy": "steps", "save_steps": 2}),
        ("galore_torch", {"optim": "galore_adamw", "optim_target_modules": ["mlp"], "optim_args": "rank=2"}),
    ],
)
def test_optimizers_of_other_packages_train_as_in_the_stock_trainer(ranks, tmp_path, package, changes):
    pytest.importorskip(package)
    changes = ADAM | {"eval_strategy": "steps", "eval_steps": 2} | changes
    expected = alone(trained, tmp_path / "stock", None, **changes)
    for resume in [None, tmp_path / "checkpoint-2"][: 1 + ("save_steps" in changes)]:
        same(on(ranks(2), trained, tmp_path, COLLECTIVE, resume, **changes)[0], expected)


def with_dropout(folder, resume):
    options = {"save_strategy": "steps", "save_steps": 2, "model": model_of(attention_dropout=0.5)}
    return trained(folder, Config(), resume, **options)


@every_device
def test_a_resumed_run_draws_the_same_dropout(ranks, tmp_path):
    whole = on(ranks(2), with_dropout, tmp_path, None)
    torch.testing.assert_close(on(ranks(2), with_dropout, tmp_path, tmp_path / "checkpoint-2"), whole, rtol=0, atol=0)


def best_of(folder, config, **changes):
    options = {"eval_strategy": "steps", "eval_steps": 1, "save_strategy": "steps", "save_steps": 1, "max_steps": 8}
    # The loss falls, so the greatest is the first, and stopping early is certain.
    options |= {"load_best_model_at_end": True, "greater_is_better": True, "save_total_limit": 2} | changes
    trainer = trainer_of(folder, config, callbacks=[transformers.EarlyStoppingCallback(3)], **options)
    trainer.eval_dataset = trainer.train_dataset[:8]
    with without_unpickling():
        trainer.train()
    trainer.save_model(folder / "final")
    return outcome(trainer), sorted(path.name for path in folder.iterdir())


@pytest.mark.parametrize("only_model", [False, True])
def test_early_stopping_ends_with_the_best_model_and_the_allowed_checkpoints(ranks, tmp_path, only_model):
    expected, folders = alone(best_of, tmp_path / "stock", None)
    assert folders == ["checkpoint-1", "checkpoint-4", "final"]
    for seen, kept in on(ranks(2), best_of, tmp_path / "ours", COLLECTIVE, save_only_model=only_model):
        same(seen, expected)
        assert kept == folders
    saved = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "ours/final").state_dict()
    same(dict(saved), {name: expected[name] for name in saved})


def evaluated_first(folder, config, base):
    load = transformers.AutoModelForCausalLM.from_pretrained if config is None else naught.from_pretrained
    trainer = trainer_of(folder, config, load(base), **ADAM)
    figures = {"before": trainer.evaluate()["eval_loss"]}
    trainer.train()
    trainer.train()
    figures["operations"] = trainer.floating_point_ops(collate(records(3)))
    return outcome(trainer) | figures | {"logits": trainer.predict(records(4, 2)).predictions[:, :3]}


@every_device
def test_a_deferred_model_evaluates_trains_twice_and_predicts(ranks, tmp_path):
    model_of().save_pretrained(tmp_path / "base")
    expected = alone(evaluated_first, tmp_path, None, tmp_path / "base")
    for seen in on(ranks(2), evaluated_first, tmp_path, COLLECTIVE, tmp_path / "base"):
        same(seen, expected)


def with_adapter(folder, config, resume=None):
    model = peft.get_peft_model(model_of(), peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"]))
    trainer = trainer_of(folder, config, model, save_strategy="steps", save_steps=2, **ADAM)
    trainer.train(resume)
    trainer.save_model()
    return outcome(trainer)


@every_device
def test_lora_saves_an_adapter_that_peft_loads_and_checkpoints_without_the_base(ranks, tmp_path):
    expected = alone(with_adapter, tmp_path / "stock", None)
    same(on(ranks(2), with_adapter, tmp_path, COLLECTIVE)[0], expected)
    loaded = peft.PeftModel.from_pretrained(model_of(), tmp_path).state_dict()
    assert all(weight.any() for name, weight in loaded.items() if "lora_B" in name)
    same(dict(loaded), {name: expected[name] for name in loaded})
    contents = json.loads((tmp_path / "checkpoint-2/naught-checkpoint.json").read_text())["contents"]
    assert all("lora_" in name for name in contents["models"][0]["parameters"])
    same(alone(with_adapter, tmp_path, Config(), tmp_path / "checkpoint-2"), expected)


def with_statistics_and_a_resting_adapter(folder, config, seed, resume=None):
    torch.manual_seed(0)
    sizes = {"embedding_size": 4, "hidden_sizes": [4], "depths": [1], "layer_type": "basic", "num_labels": 3}
    model = transformers.ResNetForImageClassification(transformers.ResNetConfig(**sizes))
    adapter = peft.LoraConfig(r=2, target_modules=["convolution"], modules_to_save=["classifier"])
    model = peft.get_peft_model(model, adapter)
    data = [{"pixel_values": 2 + 3 * torch.randn(3, 16, 16), "labels": index % 3} for index in range(32)]
    torch.manual_seed(seed)
    model.add_adapter("resting", peft.LoraConfig(r=2, target_modules=["convolution"]))
    options = {"save_strategy": "steps", "save_steps": 2, "remove_unused_columns": False, "learning_rate": 0.02}
    trainer = Trainer(model, arguments(folder, **options), train_dataset=data, naught=config)
    trainer.train(resume)
    return outcome(trainer)


def test_batch_norm_statistics_and_resting_adapters_come_back(ranks, tmp_path):
    run = functools.partial(on, ranks(2), with_statistics_and_a_resting_adapter, tmp_path, COLLECTIVE)
    whole = run(1)
    torch.testing.assert_close(run(2, tmp_path / "checkpoint-2"), whole, rtol=0, atol=0)


class Encoder(torch.nn.Module):
    """Saves itself as sentence-transformers' models do: a Hugging Face model, and a folder for another layer."""

    def __init__(self):
        super().__init__()
        self.body, self.head = model_of(), torch.nn.Linear(VOCABULARY, 1)

    def forward(self, input_ids, attention_mask, labels):
        return {"loss": self.head(self.body(input_ids).logits[:, :3]).square().mean()}


class Framework(transformers.Trainer):
    def _save(self, output_dir=None, state_dict=None):
        self.model.body.save_pretrained(output_dir)
        Path(output_dir, "head").mkdir()
        safetensors.torch.save_file(self.model.head.state_dict(), Path(output_dir, "head/model.safetensors"))


def saved_by_a_framework(folder, config):
    kind, own = (Framework, {}) if config is None else (type("Ours", (TrainerMixin, Framework), {}), {"naught": config})
    trainer = kind(Encoder(), arguments(folder, max_steps=2), collate, records(), **own)
    trainer.train()
    trainer.save_model()
    saved = transformers.AutoModelForCausalLM.from_pretrained(folder).state_dict()
    if config is not None:
        with pytest.raises((FileExistsError, naught.CheckpointError), match="File exists"):
            trainer.save_model()
    return dict(saved) | safetensors.torch.load_file(folder / "head/model.safetensors")


def test_a_subclass_saves_in_its_own_way_and_its_failure_reaches_all_ranks(ranks, tmp_path):
    expected = alone(saved_by_a_framework, tmp_path / "stock", None)
    for seen in on(ranks(2), saved_by_a_framework, tmp_path / "ours", COLLECTIVE):
        same(seen, expected)


def with_class_weights(folder, config):
    def loss(outputs, labels, num_items_in_batch):
        weights = torch.linspace(1, 3, VOCABULARY)
        return torch.nn.functional.cross_entropy(outputs.logits[:, 0], labels[:, 1], weights, reduction="sum") / 8

    trainer = trainer_of(folder, config, bf16=True, use_cpu=True, max_steps=2, average_tokens_across_devices=True)
    trainer.compute_loss_func = loss
    trainer.train()
    return outcome(trainer)["loss"]


def test_in_bf16_a_loss_may_use_fp32_tensors(ranks, tmp_path):
    expected = alone(with_class_weights, tmp_path, None)
    for seen in on(ranks(2), with_class_weights, tmp_path, COLLECTIVE):
        torch.testing.assert_close(seen, expected, rtol=4 * torch.finfo(torch.bfloat16).eps, atol=0)


def short_of_memory(folder):
    """The last rank fails in the backward pass of its second micro-batch, unless that has at most two examples."""
    trainer, passes = trainer_of(folder, COLLECTIVE, auto_find_batch_size=True, per_device_train_batch_size=4), []

    def check(gradient):
        passes.append(len(gradient))
        if trainer.args.process_index == 1 and len(passes) % 2 == 0 and len(gradient) > 2:
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2 GiB.")

    trainer.model.model.layers[0].register_forward_hook(lambda _, inputs, output: output.register_hook(check) and None)
    trainer.train()
    assert passes[:6] == [4, 4, 3, 3, 2, 2]
    return outcome(trainer)


def test_all_ranks_lower_the_batch_size_when_one_runs_out_of_memory(ranks, tmp_path):
    expected = alone(trained, tmp_path, None)
    for seen in on(ranks(2), short_of_memory, tmp_path):
        same(seen, expected)


class Seq2SeqTrainer(TrainerMixin, transformers.Seq2SeqTrainer):
    pass


class StopsAtItsFirstToken(transformers.T5ForConditionalGeneration):
    """Generates for as long as the first input says, so that ranks make different numbers of passes."""

    def generate(self, input_ids, **options):
        return super().generate(input_ids, **options | {"max_length": 2 + int(input_ids[0, 0]) % 7})


class SamplesOnRankZero(transformers.TrainerCallback):
    def on_step_end(self, args, state, control, model, **_):
        if state.is_world_process_zero:
            model.generate(torch.tensor([[5, 6]]))


def translated(folder, config):
    torch.manual_seed(0)
    sizes = {"d_model": 8, "d_kv": 4, "d_ff": 12, "num_layers": 2, "num_heads": 2, "dropout_rate": 0.0}
    model = StopsAtItsFirstToken(transformers.T5Config(vocab_size=VOCABULARY, decoder_start_token_id=0, **sizes))
    options = {"predict_with_generate": True, "per_device_eval_batch_size": 1, "max_steps": 2}
    # T5 takes the mean of each micro-batch, so those must be the same too.
    options |= {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 4 // size()}
    args = arguments(folder, transformers.Seq2SeqTrainingArguments, **options)
    kind, own = (transformers.Seq2SeqTrainer, {}) if config is None else (Seq2SeqTrainer, {"naught": config})
    trainer = kind(model, args, collate, records(), callbacks=[SamplesOnRankZero()], **own)
    trainer.train()
    evaluation = records(6, 1)
    assert evaluation[0]["input_ids"][0] % 7 != evaluation[1]["input_ids"][0] % 7
    result = trainer.predict(evaluation)
    return outcome(trainer) | {"generated": result.predictions, "test_loss": result.metrics["test_loss"]}


def test_seq2seq_generates_to_different_lengths_on_each_rank(ranks, tmp_path):
    expected = alone(translated, tmp_path, None)
    for seen in on(ranks(2), translated, tmp_path, COLLECTIVE):
        same(seen, expected)


class SFTTrainer(TrainerMixin, trl.SFTTrainer):
    pass


class DPOTrainer(TrainerMixin, trl.DPOTrainer):
    pass


class SFTConfig(ArgumentsMixin, trl.SFTConfig):
    pass


def tokenizer():
    words = {word: index for index, word in enumerate(["<pad>", "<unk>", "<eos>", *map(str, range(3, VOCABULARY))])}
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "<unk>"))
    core.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, pad_token="<pad>", eos_token="<eos>")


def table(**seeds):
    columns = {name: [" ".join(["", *map(str, ids)]) for ids in texts(16, seed)] for name, seed in seeds.items()}
    return datasets.Dataset.from_dict(columns)


def supervised(folder, file, **changes):
    args = arguments(folder, SFTConfig if file else trl.SFTConfig, deepspeed=file, max_steps=3, **changes)
    kind = SFTTrainer if file else trl.SFTTrainer
    trainer = kind(model_of(), args, train_dataset=table(prompt=0, completion=1), processing_class=tokenizer())
    trainer.train()
    trainer.save_model()
    assert (trainer.model.model.layers[0]._compiled_call_impl is not None) == args.torch_compile
    return outcome(trainer, (*FIGURES, "num_tokens"))


def test_sft_takes_its_deepspeed_argument_without_deepspeed(ranks, tmp_path):
    expected = alone(supervised, tmp_path / "stock", None)
    for seen in on(ranks(2), supervised, tmp_path, {"zero_optimization": {"stage": 3}}):
        same(seen, expected)
    assert transformers.AutoTokenizer.from_pretrained(tmp_path)("5 6").input_ids == [5, 6]


@pytest.mark.slow
def test_sft_packs_examples_into_sequences_that_two_ranks_share(ranks, tmp_path):
    options = {"packing": True, "max_length": 24}
    expected = alone(supervised, tmp_path / "stock", None, **options)
    file = {"zero_optimization": {"stage": 3}, "sequence_parallel_size": 2}
    for seen in on(ranks(2), supervised, tmp_path, file, data_ranks=1, **options):
        same(seen, expected)


@pytest.mark.slow
def test_sft_trains_a_compiled_model(ranks, tmp_path):
    expected = alone(supervised, tmp_path / "stock", None)
    options = {"torch_compile": True, "torch_compile_backend": "aot_eager"}
    for seen in on(ranks(2), supervised, tmp_path, {"zero_optimization": {"stage": 3}}, **options):
        same(seen, expected)


@pytest.mark.parametrize("kind", [TrainingArguments, SFTConfig])
def test_the_deepspeed_flag_is_parsed(tmp_path, kind):
    with launched():
        flags = ["--output_dir", str(tmp_path), "--bf16", "false", "--deepspeed", "ds.json"]
        assert transformers.HfArgumentParser(kind).parse_args_into_dataclasses(flags)[0].deepspeed == "ds.json"


def preferred(folder, config, reference, **changes):
    kind, own = (trl.DPOTrainer, {}) if config is None else (DPOTrainer, {"naught": config})
    own |= {"peft_config": peft.LoraConfig(r=2, target_modules=["v_proj"])} if reference == "base" else {}
    own |= {"ref_model": model_of(1)} if reference == "model" else {}
    args = arguments(folder, trl.DPOConfig, max_steps=3, **changes)
    data = datasets.load_from_disk(folder / "data")
    trainer = kind(model_of(), args=args, train_dataset=data, processing_class=tokenizer(), **own)
    trainer.train()
    if config is not None and reference == "model":
        held = naught.report(trainer.ref_model)
        assert (
            held.parameters < 0.6 * 4 * trainer.ref_model.num_parameters()
            and held.used - held.buffers == held.parameters
        )
    return outcome(trainer, (*FIGURES, "rewards/margins"))


@pytest.mark.parametrize(
    ("reference", "changes"),
    [
        ("model", {"sync_ref_model": True, "ref_model_sync_steps": 2}),
        ("base", {}),
        ("none", {"precompute_ref_log_probs": True}),
    ],
)
def test_dpo_follows_the_stock_trainer_with_a_sharded_reference(ranks, tmp_path, reference, changes):
    for name in "stock", "ours":
        table(prompt=0, chosen=1, rejected=2).save_to_disk(tmp_path / name / "data")
    expected = alone(preferred, tmp_path / "stock", None, reference, **changes)
    for seen in on(ranks(2), preferred, tmp_path / "ours", COLLECTIVE, reference, **changes):
        same(seen, expected)


@pytest.mark.slow
def test_dpo_follows_the_stock_trainer_on_split_sequences(ranks, tmp_path):
    for name in "stock", "ours":
        table(prompt=0, chosen=1, rejected=2).save_to_disk(tmp_path / name / "data")
    expected = alone(preferred, tmp_path / "stock", None, "model")
    config = Config(transport="collective", sequence_parallel=2)
    for seen in on(ranks(2), preferred, tmp_path / "ours", config, "model", data_ranks=1):
        same(seen, expected)


AUTO = {
    "zero_optimization": {"stage": 2, "reduce_bucket_size": "auto"},
    "bf16": {"enabled": "auto"},
    "optimizer": {"type": "AdamW", "params": dict.fromkeys(["lr", "betas", "eps", "weight_decay"], "auto")},
    "scheduler": {
        "type": "WarmupDecayLR",
        "params": dict.fromkeys(["warmup_min_lr", "warmup_max_lr", "warmup_num_steps", "total_num_steps"], "auto"),
    },
    **dict.fromkeys(["gradient_clipping", "gradient_accumulation_steps", "train_batch_size"], "auto"),
}


def like_the_file(folder):
    """DeepSpeed decays all weights alike, and its warm-up of 2 steps follows an update at the lowest rate."""
    model = model_of()
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, eps=1e-2, weight_decay=0.1)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, [0, 0, 1, 1, 0.75, 0.5, 0.25].__getitem__)
    args = arguments(folder, transformers.TrainingArguments, max_steps=6)
    trainer = transformers.Trainer(model, args, collate, records(), optimizers=(optimizer, scheduler))
    trainer.train()
    return outcome(trainer)


def test_a_deepspeed_file_gets_auto_from_the_arguments_and_its_own_optimizer_and_scheduler(ranks, tmp_path):
    (file := tmp_path / "ds.json").write_text(json.dumps(AUTO))
    options = ADAM | {"max_steps": 6, "save_strategy": "steps", "save_steps": 3}
    expected = alone(like_the_file, tmp_path)
    for seen in on(ranks(2), trained, tmp_path, file, **options):
        same(seen, expected)
    with pytest.warns(naught.NaughtWarning, match="does not need .*reduce_bucket_size"):
        same(alone(trained, tmp_path, AUTO, tmp_path / "checkpoint-3", **options), expected)


def overflowing(folder):
    config = Config(loss_scale=naught.LossScale(initial=2**30, factor=2**10), precision="fp16")
    trainer = trainer_of(folder, config, fp16=True)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", naught.NaughtWarning)
        trainer.train()
    return outcome(trainer), naught.report(trainer.model).skipped, trainer.model.dtype


def test_fp16_scales_the_loss_and_a_skipped_step_holds_the_scheduler(ranks, tmp_path):
    for seen, skipped, dtype in on(ranks(2), overflowing, tmp_path):
        assert (skipped, dtype) == (2, torch.float16)
        same(seen["learning_rate"], torch.tensor([0.3, 0.3, 0.3, 0.225]))
        assert seen["grad_norm"][2:].isfinite().all() and not seen["lm_head.weight"].equal(model_of().lm_head.weight)


@pytest.mark.filterwarnings("ignore::naught.NaughtWarning")
@pytest.mark.parametrize(
    ("config", "changes", "message"),
    [
        (Config(), {"fsdp": True}, "honour fsdp"),
        (Config(), {"save_on_each_node": True}, "honour save_on_each_node"),
        (Config(), {"enable_jit_checkpoint": True}, "honour enable_jit_checkpoint"),
        (Config(), {"ddp_broadcast_buffers": True}, "honour ddp_broadcast_buffers"),
        (Config(), {"fp16_full_eval": True}, "honour fp16_full_eval"),
        (Config(), {"optim": "adalomo"}, 'honour optim="adalomo"'),
        (Config(), {"optim": "galore_adamw", "save_strategy": "steps"}, "Set save_only_model=True"),
        (Config(), {"deepspeed": AUTO}, "Both naught= and"),
        (Config(precision="bf16"), {"fp16": True}, 'fp16=True in TrainingArguments contradicts .*precision="bf16"'),
        (Config(pipeline_parallel=2), {}, "pipeline_parallel=2 needs"),
        ({"stage": 4}, {}, "stage=4"),
        (3, {}, "not a int"),
        (AUTO | {"gradient_clipping": 2}, {}, "gradient_clipping is 2.*, but max_grad_norm is 1.0"),
        (AUTO | {"train_batch_size": 16}, {}, "train_batch_size, 16, is not equal"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(tmp_path, config, changes, message):
    with launched(), pytest.raises(naught.ConfigError, match=message):
        trainer_of(tmp_path, config, **changes)


def test_a_second_optimizer_a_partitioned_model_and_a_misplaced_mixin_are_refused(tmp_path):
    model = model_of()
    with (
        launched(),
        pytest.raises(naught.ConfigError, match="has its own optimizer"),
        pytest.warns(naught.NaughtWarning),
    ):
        Trainer(model, arguments(tmp_path), optimizers=(torch.optim.SGD(model.parameters()), None), naught=AUTO)
    model.lm_head.weight.ds_id = 0  # DeepSpeed's mark
    with pytest.raises(naught.ConfigError, match="Import TrainingArguments from naught"):
        Trainer(model)
    with pytest.raises(naught.ConfigError, match="Name it before the trainer"):
        type("Wrong", (transformers.Trainer, TrainerMixin), {})


def test_the_stock_arguments_follow_a_launch_for_fsdp(tmp_path):
    variables = {"ACCELERATE_USE_FSDP": "true", "FSDP_VERSION": "2", "FSDP_RESHARD_AFTER_FORWARD": "false"}
    with launched(**variables, ACCELERATE_MIXED_PRECISION="bf16"):
        trainer = Trainer(model_of(), arguments(tmp_path, transformers.TrainingArguments, ddp_timeout=60))
    expected = Config(stage=2, precision="bf16", timeout=60)
    assert dataclasses.replace(trainer.accelerator.naught_config, device=None) == expected


def test_a_release_that_does_not_fit_is_named_with_those_that_do():
    def release(version):
        return types.SimpleNamespace(__name__="transformers", __version__=version)

    releases.check_release(release("5.17.0"))
    releases.check_release(release("5.40.0.dev0"))
    for version in "4.57.1", "5.9.0", "6.0.0rc1":
        with pytest.raises(naught.ConfigError, match=f'transformers {version}: .*install "transformers>=5.17,<5.28"'):
            releases.check_release(release(version))
    with pytest.raises(naught.ConfigError, match=r"5.40.0: its Trainer has no _renamed\."):
        releases.check_overrides(release("5.40.0"), transformers.Trainer, "_save _renamed")


def test_the_example_learns(ranks, tmp_path):
    output = on(ranks(2), example, "transformers_trainer.py", tmp_path)[0]
    first, _, last = map(float, re.findall(r"'loss': '?([\d.]+)", output))
    assert last < first / 2
    assert [path.name for path in tmp_path.glob("checkpoint-*")] == ["checkpoint-30"]
    assert (
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path)(torch.tensor([[7, 8]])).logits[0, 1].argmax() == 9
    )
