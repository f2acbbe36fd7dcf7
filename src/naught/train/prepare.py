"""Turns flags into a `Job`, in one process and before any rank loads a weight, so that errors come early and once."""

from __future__ import annotations

import contextlib
import dataclasses
import math
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch

from naught import hardware
from naught.console.messages import flag
from naught.console.progress import Progress, counted
from naught.errors import CheckpointError, ConfigError
from naught.mesh import Mesh
from naught.pipeline.cut import cut_model
from naught.tensor.plan import make_plan
from naught.train import config_file
from naught.train.auto import planned
from naught.train.corpus import READING_FLAGS, Corpus, corpus_for, longest_example
from naught.train.data.files import HUB
from naught.train.data.packing import Packs
from naught.train.data.tokens import Tokens
from naught.train.deepspeed_file import DeepSpeedFile
from naught.train.job import Job
from naught.train.models.language import LanguageModel
from naught.train.models.selection import open_model
from naught.train.optimizers import check_optimizer
from naught.train.options import Options
from naught.train.output import Output, unused_folder, write_unless_edited
from naught.train.summary import print_preview, print_summary
from naught.train.trackers import check_trackers
from naught.zero.scopes import find_scopes

BUILT_IN_STEPS = 300
HELD_OUT_FRACTION, HELD_OUT_MOST = 0.05, 32
_UNNORMALIZED_RATE = 20  # times AdamW's, for SGD and Adafactor, whose steps are far smaller than the rate


class _Resolved(NamedTuple):
    job: Job
    flags: Mapping[str, Any]  # With those that a resumed run inherits.
    model: LanguageModel
    corpus: Corpus
    eval_corpus: Corpus | None


@contextlib.contextmanager
def prepared(given: Mapping[str, Any], progress: Progress, joined_ranks: int | None = None) -> Iterator[Job]:
    """Yield the job for the flags `given`, and hold its output folder meanwhile.

    `joined_ranks` is the size of a job that another launcher has started.
    """
    if joined_ranks is not None and given.get("ranks", joined_ranks) != joined_ranks:
        raise ConfigError(f"--ranks is {given['ranks']}, but the launcher started {joined_ranks}. Leave --ranks out.")
    output = _output(given)
    with output.claimed():
        job, flags, _, corpus, eval_corpus = _checked(given, output, progress, joined_ranks)

        # Only now, with nothing left to refuse, does anything of an earlier run change.
        for folder, unfinished in (output.tokens, output.unfinished), (output.eval_tokens, output.unfinished_eval):
            if unfinished.exists():
                output.finish(folder, unfinished)
        if job.options.overwrite:
            output.clear()
        output.rewind_metrics(job.resumed)
        data = {**corpus.record(), "eval": eval_corpus and eval_corpus.record()}
        output.write_record({"flags": _inheritable(flags), "fixed": _fixed(job), **data})
        # The default precision depends on the hardware.
        precision = {} if job.options.deepspeed else {"precision": job.options.config().precision}
        if not write_unless_edited(output.config, config_file.text_of(_inheritable(flags) | precision), "# {}"):
            progress.say(f"warning: {output.config} is yours, so it stays. This run's flags are in {output.record}.")
        print_summary(job, progress)
        yield job


def dry_run(given: Mapping[str, Any], progress: Progress, joined_ranks: int | None = None) -> Job:
    """Check the flags, read all the data and say what was read. Nothing is written."""
    job, _, model, corpus, _ = _checked({**given, "dry_run": True}, _output(given), progress, joined_ranks)
    print_summary(job, progress)
    print_preview(corpus.read, job, model.tokenizer, progress)
    return job


def _checked(given: Mapping[str, Any], output: Output, progress: Progress, joined_ranks: int | None) -> _Resolved:
    """Make every check, for a real run and a dry one alike."""
    record = output.read_record() if given.get("resume") or not given.get("dry_run") else None
    resumed = _resumed_step(given, output, record, progress)
    flags = _with_earlier(given, record["flags"]) if record and given.get("resume") else dict(given)
    earlier = record if resumed else None
    kept = Corpus.kept(output.tokens, record), Corpus.kept(output.eval_tokens, record and record.get("eval"))
    if given.get("dry_run") and not resumed:
        kept = None, None  # The preview comes from reading.
    # A run goes on without its data files, unless it is told to read them again.
    trusted = earlier is not None and not given.keys() & {*READING_FLAGS, "eval_data"}
    resolved = _resolve(flags, output, progress, joined_ranks, earlier, kept, trusted)
    job = dataclasses.replace(resolved.job, resumed=resumed)
    if earlier:
        _check_same_run(earlier, job)
    return resolved._replace(job=job)


def _output(given: Mapping[str, Any]) -> Output:
    if given.get("resume") and not given.get("output"):
        raise ConfigError("--resume needs --output, the folder of the run to continue.")
    return Output(given.get("output") or unused_folder())


def _resolve(
    flags: Mapping[str, Any],
    output: Output,
    progress: Progress,
    joined_ranks: int | None,
    earlier: Mapping[str, Any] | None,
    kept: tuple[Corpus | None, Corpus | None],
    trusted: bool,
) -> _Resolved:
    """Resolve every option that the flags leave unset. The data comes last, because it takes longest."""
    options = Options.of({**flags, "output": str(output.folder)})
    check_trackers(options)
    check_optimizer(options)
    file = DeepSpeedFile(options.deepspeed, flags) if options.deepspeed else None
    ranks, gpu, options = _resolve_hardware(options, joined_ranks, file)
    config = options.config()
    data_ranks = ranks // config.ranks_per_batch
    default_batch = 8 if options.model else 16
    if file:
        options = file.resolve(options, data_ranks, default_batch, earlier["fixed"]["batch_size"] if earlier else None)
        for remark in file.remarks(ranks):
            progress.say(f"warning: {remark}")
    model = open_model(options)
    _check_model(options, model)
    corpus, eval_corpus = kept[0], kept[1] if options.eval_data else None
    if not (corpus and trusted):
        corpus = corpus_for(options, model, output.unfinished, corpus, progress)
    if options.eval_data and not (eval_corpus and trusted):
        eval_corpus = corpus_for(options, model, output.unfinished_eval, eval_corpus, progress, held_out=True)
    tokens = corpus.read.tokens

    sequence = options.sequence or _default_sequence(options, model, tokens)
    held_out, batch_size = _held_out(options, tokens, sequence), options.batch_size or default_batch
    if options.keep_best and not held_out and not eval_corpus:
        raise ConfigError(
            "--keep-best goes by the held-out loss, but nothing is held out. Add --eval-data or --held-out."
        )
    packs = Packs(tokens.windows(sequence), corpus.read.lengths, sequence, held_out) if options.pack else None
    rows = len(packs) if packs else tokens.sequences(sequence) - held_out
    steps = _steps(options, rows / batch_size)
    lr = _default_rate(options) if options.lr is None else options.lr
    warmup = min(steps // 10, 1000) if options.warmup is None else options.warmup
    optimizer, scheduler = file.parts(options, lr, warmup, steps) if file else (None, None)
    job = Job(
        options=dataclasses.replace(options, sequence=sequence),
        shape=model.shape,
        tokens=tokens,
        output=str(options.output),
        ranks=ranks,
        data_ranks=data_ranks,
        gpu=gpu,
        batch_size=batch_size,
        sequence=sequence,
        held_out=held_out,
        rows=rows,
        padding=packs.padding if packs else None,
        eval_tokens=eval_corpus.read.tokens if eval_corpus else None,
        steps=steps,
        lr=lr,
        warmup=warmup,
        optimizer=optimizer,
        scheduler=scheduler,
    )
    return _Resolved(planned(job, model, progress) if options.auto else job, flags, model, corpus, eval_corpus)


def _resumed_step(given: Mapping[str, Any], output: Output, record: object, progress: Progress) -> int:
    results = output.results()
    if given.get("dry_run") and not given.get("resume"):
        return 0  # It shows the data, whatever the folder holds.
    if record is None and (foreign := results or list(filter(Path.exists, [output.tokens, output.eval_tokens]))):
        raise ConfigError(f"{foreign[0]} exists, and no run of naught train made it. Choose another --output.")
    if given.get("resume"):
        if steps := output.saved_steps():
            return steps[-1]
        if output.model in results:
            raise ConfigError(f"The run in {output.folder} has ended and left no checkpoint. Choose another --output.")
        progress.say(f"{output.folder} holds no checkpoint yet, so the run starts from its first step.")
    elif results and not given.get("overwrite"):
        raise ConfigError(
            f"{output.folder} holds an earlier run. Continue it with --resume, replace it with --overwrite, "
            "or choose another --output."
        )
    for path in filter(None, [given.get("model"), *given.get("data", ()), *given.get("eval_data", ())]):
        if given.get("overwrite") and any(Path(path).resolve().is_relative_to(each.resolve()) for each in results):
            raise ConfigError(f"--overwrite would delete {path}, which this run reads. Choose another --output.")
    return 0


def _with_earlier(given: Mapping[str, Any], earlier: Mapping[str, Any]) -> dict[str, Any]:
    """Return the flags of the run that is resumed, with those given now on top."""
    replaced = ("steps", "epochs") if "steps" in given or "epochs" in given else ()
    return {**{name: value for name, value in earlier.items() if name not in replaced}, **given}


def _inheritable(flags: Mapping[str, Any]) -> dict[str, Any]:
    """Return the flags that a resumed run inherits, in a form that holds from any working directory."""
    kept = {name: value for name, value in flags.items() if name not in ("output", "resume", "overwrite")}
    for name in kept.keys() & {"data", "eval_data"}:
        kept[name] = [
            path if path.startswith(HUB) else os.path.abspath(os.path.expanduser(path)) for path in kept[name]
        ]
    for name in "model", "deepspeed", "chat_template":
        if kept.get(name) and os.path.exists(kept[name]):
            kept[name] = os.path.abspath(kept[name])
    return kept


def _resolve_hardware(
    options: Options, joined_ranks: int | None, file: DeepSpeedFile | None
) -> tuple[int, bool, Options]:
    """Return the number of ranks, whether they use GPUs, and `options` with a precision and the file's sharding."""
    asked = options.sharding.get("device")
    device = hardware.compute_device(asked, ())
    gpu = device.type == "cuda"
    usable = torch.cuda.device_count() if asked in (None, "cuda") else 1
    precision = "bf16" if hardware.has_native_bf16(device) else "fp32"

    def on(ranks: int | None) -> Options:
        fields = {"precision": precision, **options.sharding, **(file.sharding(precision, ranks) if file else {})}
        return dataclasses.replace(options, sharding=fields)

    config = on(joined_ranks or options.ranks).config()
    together = config.least_ranks
    ranks = joined_ranks or options.ranks or (max(usable, together) if gpu else together)
    Mesh.configured(ranks, config)
    if gpu and joined_ranks is None and ranks > usable:
        raise ConfigError(f"--ranks is {ranks}, but each rank needs a GPU and there are {usable}. Lower --ranks.")
    return ranks, gpu, on(ranks)


def _check_model(options: Options, model: LanguageModel) -> None:
    classes = sorted({type(module).__name__ for module in model.module.modules()})
    for name in options.sharding.get("units") or ():
        if name not in classes:
            raise ConfigError(f"--units names {name}, but the model's modules are of the classes {', '.join(classes)}.")
    config, roots = options.config(), [("", model.module)]
    if config.tensor_parallel > 1:
        make_plan(roots, config.tensor_plan, config.tensor_parallel)
    if config.pipeline_parallel > 1:
        cut_model(roots, find_scopes(roots, config.units), config)
    if config.tensor_parallel > 1 and options.optimizer.lower() in ("muon", "adafactor"):
        raise ConfigError(
            f"--optimizer {options.optimizer} needs whole matrices, which --tensor-parallel splits. Drop one."
        )
    context = model.shape.context
    if context and options.sequence and options.sequence > context:
        raise ConfigError(f"--sequence is {options.sequence}, but the model has {context} positions. Lower --sequence.")


def _default_sequence(options: Options, model: LanguageModel, tokens: Tokens) -> int:
    if options.pack and tokens.examples:
        return longest_example(options, model)
    for_text = min(256, model.shape.context or 256) if options.model else 128
    return max(for_text if tokens.text else 1, tokens.longest)


def _default_rate(options: Options) -> float:
    factor = _UNNORMALIZED_RATE if options.optimizer.lower() in ("sgd", "adafactor") else 1
    if options.model:
        return factor * (2e-4 if options.lora else 5e-5)
    return factor * min(6e-3, 0.5 / options.width)  # A wider model trained from scratch needs a lower rate.


def _held_out(options: Options, tokens: Tokens, sequence: int) -> int:
    sequences = tokens.sequences(sequence)
    if options.held_out is None:
        return 0 if options.eval_data else min(int(HELD_OUT_FRACTION * sequences), HELD_OUT_MOST)
    held_out = math.ceil(options.held_out * sequences) if options.held_out < 1 else int(options.held_out)
    if held_out >= sequences:
        raise ConfigError(
            f"--held-out leaves nothing to train on: the data makes {counted(sequences, 'sequence')} of up to "
            f"{sequence} tokens. Lower --held-out, or give more data."
        )
    return held_out


def _steps(options: Options, in_an_epoch: float) -> int:
    if options.steps is None and options.epochs is None and options.model is None:
        return BUILT_IN_STEPS
    return options.steps or math.ceil(round((options.epochs or 1) * in_an_epoch, 9)) or 1


def _fixed(job: Job) -> dict[str, Any]:
    """Return the settings that decide which model meets which batch at a step, and what a checkpoint holds."""
    shape = {} if job.options.model else {"layers": job.shape.layers, "width": job.shape.width}
    batches = {"sequence": job.sequence, "batch_size": job.batch_size, "held_out": job.held_out}
    options = job.options
    alpha = options.lora and (options.lora_alpha or 2 * options.lora)
    adapters = {
        "lora": options.lora,
        "lora_alpha": alpha,
        "base_precision": options.base_precision,
        "lora_targets": " ".join(sorted(options.lora_targets)) or None,
        "dora": options.dora or None,
        "train_whole": " ".join(sorted(options.train_whole)) or None,
    }
    # None stands for a default, as in the record of a release that had no such flag.
    optimizer = None if options.optimizer.lower() == "adamw" else options.optimizer.lower()
    return {**shape, **adapters, "pack": options.pack or None, **batches, "seed": options.seed, "optimizer": optimizer}


def _check_same_run(earlier: Mapping[str, Any], job: Job) -> None:
    # Another --sequence cuts examples elsewhere, and is the more useful error.
    other_sequence = (
        job.tokens.examples
        and job.sequence != earlier["fixed"]["sequence"]
        and job.tokens.records == earlier["tokens"]["records"]
    )
    if job.tokens.digest != earlier["tokens"]["digest"] and not other_sequence:
        raise CheckpointError(
            f"The data, or the model's tokenizer, is not what the run in {job.output} was trained on, so there is no "
            "place to go on from. Leave --data and --model out, or start a new run in another --output."
        )
    measured = earlier.get("eval") and earlier["eval"]["tokens"]["digest"]
    if measured and measured != (job.eval_tokens and job.eval_tokens.digest) and not other_sequence:
        raise ConfigError(
            f"--eval-data is not what the run in {job.output} was measured on, so its losses could not be "
            "compared. Leave --eval-data out, or start a new run in another --output."
        )
    for name, value in _fixed(job).items():
        if (was := earlier["fixed"].get(name)) != value:
            raise ConfigError(
                f"{flag(name)} is {value}, but the run in {job.output} has {'none' if was is None else was}, and a "
                f"resumed run keeps it. Leave {flag(name)} out, or start a new run in another --output."
            )
    if job.resumed > job.steps:
        raise ConfigError(
            f"The run in {job.output} is at step {job.resumed}, past its end at {job.steps}. Raise --steps."
        )
