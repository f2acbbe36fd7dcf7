"""Turns flags into a `Job`, in one process and before any rank loads a weight, so that errors come early and once."""

from __future__ import annotations

import contextlib
import dataclasses
import math
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

from naught import hardware
from naught.errors import CheckpointError, ConfigError
from naught.mesh import Mesh
from naught.pipeline.cut import cut_model
from naught.tensor.plan import make_plan
from naught.train import text
from naught.train.data import Tokens, sequences_in, tokenize
from naught.train.job import Job
from naught.train.models import LanguageModel, open_model
from naught.train.options import Options, flag
from naught.train.output import Output, unused_folder
from naught.train.progress import Meter, Progress, counted
from naught.zero.partition import find_scopes

BUILT_IN_STEPS = 300
HELD_OUT_FRACTION, HELD_OUT_MOST = 0.05, 32
_STRUCTURED = (".json", ".jsonl", ".ndjson", ".csv", ".tsv")


@contextlib.contextmanager
def prepared(given: Mapping[str, Any], progress: Progress, joined_ranks: int | None = None) -> Iterator[Job]:
    """Yield the job for the flags `given`, and hold its output folder meanwhile.

    `joined_ranks` is the size of a job that another launcher has started.
    """
    if joined_ranks is not None and given.get("ranks", joined_ranks) != joined_ranks:
        raise ConfigError(f"--ranks is {given['ranks']}, but the launcher started {joined_ranks}. Leave --ranks out.")
    if given.get("resume") and not given.get("output"):
        raise ConfigError("--resume needs --output, the folder of the run to continue.")
    output = Output(given.get("output") or unused_folder())
    with output.claimed():
        record = output.read_record()
        resumed = _resumed_step(given, output, record, progress)
        flags = _with_earlier(given, record["flags"]) if record and given.get("resume") else dict(given)
        options = Options.of({**flags, "output": str(output.folder)})
        ranks, gpu, options = _settle_hardware(options, joined_ranks)
        model = open_model(options)
        _check_units(options, model)
        _check_cuts(options, model)
        sequence = _sequence(options, model)

        files = list(options.data) or text.standard_library()
        earlier = record if resumed else None
        tokens, sources = _tokens(files, options, model, output, earlier, "data" in given, progress)
        job = _job(options, model, tokens, sequence, ranks, gpu, resumed)
        if earlier:
            _check_same_run(earlier, job)

        # Only now, with nothing left to refuse, does anything of an earlier run change.
        if output.unfinished.exists():
            output.finish(output.tokens)
        if options.overwrite:
            output.clear()
        output.rewind_metrics(resumed)
        facts = {"fixed": _fixed(job), "sources": sources, "tokens": dataclasses.asdict(tokens)}
        output.write_record({"flags": _lasting(flags), **facts})
        _introduce(job, len(files), progress)
        yield job


def _resumed_step(given: Mapping[str, Any], output: Output, record: object, progress: Progress) -> int:
    results = output.results()
    if record is None and (foreign := results or [output.tokens] * output.tokens.exists()):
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
    for path in filter(None, [given.get("model"), *given.get("data", ())]):
        if given.get("overwrite") and any(Path(path).resolve().is_relative_to(each.resolve()) for each in results):
            raise ConfigError(f"--overwrite would delete {path}, which this run reads. Choose another --output.")
    return 0


def _with_earlier(given: Mapping[str, Any], earlier: Mapping[str, Any]) -> dict[str, Any]:
    """Return the flags of the run that is resumed, with those given now on top."""
    replaced = ("steps", "epochs") if "steps" in given or "epochs" in given else ()
    return {**{name: value for name, value in earlier.items() if name not in replaced}, **given}


def _lasting(flags: Mapping[str, Any]) -> dict[str, Any]:
    """Return the flags that a resumed run inherits, in a form that holds from any working directory."""
    kept = {name: value for name, value in flags.items() if name not in ("output", "resume", "overwrite")}
    if "data" in kept:
        kept["data"] = [os.path.abspath(path) for path in kept["data"]]
    if kept.get("model") and os.path.isdir(kept["model"]):
        kept["model"] = os.path.abspath(kept["model"])
    return kept


def _settle_hardware(options: Options, joined_ranks: int | None) -> tuple[int, bool, Options]:
    """Return the number of ranks, whether they use GPUs, and `options` with a precision."""
    asked = options.sharding.get("device")
    device = hardware.compute_device(asked, ())
    gpu = device.type == "cuda"
    usable = torch.cuda.device_count() if asked in (None, "cuda") else 1
    config = options.config()
    together = config.tensor_parallel * config.pipeline_parallel
    ranks = joined_ranks or options.ranks or (max(usable, together) if gpu else together)
    Mesh.of(ranks, config.pipeline_parallel, config.tensor_parallel)
    if gpu and joined_ranks is None and ranks > usable:
        raise ConfigError(f"--ranks is {ranks}, but each rank needs a GPU and there are {usable}. Lower --ranks.")
    sharding = {"precision": "bf16" if hardware.has_native_bf16(device) else "fp32", **options.sharding}
    options = dataclasses.replace(options, sharding=sharding)
    options.config()
    return ranks, gpu, options


def _check_units(options: Options, model: LanguageModel) -> None:
    classes = sorted({type(module).__name__ for module in model.module.modules()})
    for name in options.sharding.get("units") or ():
        if name not in classes:
            raise ConfigError(f"--units names {name}, but the model's modules are of the classes {', '.join(classes)}.")


def _check_cuts(options: Options, model: LanguageModel) -> None:
    config, roots = options.config(), [("", model.module)]
    if config.tensor_parallel > 1:
        make_plan(roots, config.tensor_plan, config.tensor_parallel)
    if config.pipeline_parallel > 1:
        cut_model(roots, find_scopes(roots, config.units), config)


def _sequence(options: Options, model: LanguageModel) -> int:
    context = model.shape.context
    if context and options.sequence and options.sequence > context:
        raise ConfigError(f"--sequence is {options.sequence}, but the model has {context} positions. Lower --sequence.")
    return options.sequence or (min(256, context or 256) if options.model else 128)


def _stamps(files: list[str]) -> list[Any] | None:
    """Return what changes when a file does, or None if one of them is a pipe or is missing."""
    if not all(map(os.path.isfile, files)):
        return None
    return [[os.path.abspath(path), os.path.getsize(path), os.path.getmtime(path)] for path in files]


def _tokens(
    files: list[str],
    options: Options,
    model: LanguageModel,
    output: Output,
    earlier: Mapping[str, Any] | None,
    named: bool,
    progress: Progress,
) -> tuple[Tokens, object]:
    """Return the tokens and what they were made from. New ones are left in the output's `unfinished`."""
    sources = {"files": _stamps(files), "encoding": options.encoding}
    if earlier and (not named or (sources["files"] and sources == earlier["sources"])):
        tokens = Tokens(**earlier["tokens"])
        if output.tokens.is_file() and output.tokens.stat().st_size == tokens.bytes:
            return tokens, earlier["sources"]
    with progress.task("Tokenizing", Meter(sum(map(text.size_of, files)))) as meter:
        tokens = tokenize(files, options.encoding, model.tokenizer, output.unfinished, meter.advance)
    if tokens.largest >= model.shape.vocabulary:
        raise ConfigError(
            f"The tokenizer of {options.model} gives token {tokens.largest}, but the model embeds only "
            f"{model.shape.vocabulary}. Use the tokenizer that the model was trained with."
        )
    if tokens.count < 2:
        raise ConfigError(f"{files[0]} holds a single token, so there is nothing to predict. Give more text.")
    for path in files:
        if path.lower().endswith(_STRUCTURED):
            progress.say(f"warning: {path} is read as plain text, its keys and punctuation included.")
    return tokens, sources


def _job(
    options: Options, model: LanguageModel, tokens: Tokens, sequence: int, ranks: int, gpu: bool, resumed: int
) -> Job:
    sequences = sequences_in(tokens.count, sequence)
    if options.held_out is None:
        held_out = min(int(HELD_OUT_FRACTION * sequences), HELD_OUT_MOST)
    else:
        held_out = math.ceil(options.held_out * sequences) if options.held_out < 1 else int(options.held_out)
    if held_out >= sequences:
        raise ConfigError(
            f"--held-out leaves nothing to train on: the data makes {counted(sequences, 'sequence')} of {sequence} "
            "tokens. Lower --held-out or --sequence, or give more text."
        )
    batch_size = options.batch_size or (8 if options.model else 16)
    steps = options.steps
    if steps is None and options.epochs is None and options.model is None:
        steps = BUILT_IN_STEPS
    if steps is None:
        steps = math.ceil((options.epochs or 1) * (sequences - held_out) / batch_size)
    # A wider model trained from scratch needs a lower rate.
    lr = 5e-5 if options.model else min(6e-3, 0.5 / options.width)
    config = options.config()
    return Job(
        options=dataclasses.replace(options, sequence=sequence),
        shape=model.shape,
        tokens=tokens,
        output=str(options.output),
        ranks=ranks,
        data_ranks=ranks // (config.tensor_parallel * config.pipeline_parallel),
        gpu=gpu,
        batch_size=batch_size,
        sequence=sequence,
        held_out=held_out,
        steps=steps,
        lr=lr if options.lr is None else options.lr,
        warmup=min(steps // 10, 1000) if options.warmup is None else options.warmup,
        resumed=resumed,
    )


def _fixed(job: Job) -> dict[str, Any]:
    """Return the settings that decide which model meets which batch at a step."""
    shape = {} if job.options.model else {"layers": job.shape.layers, "width": job.shape.width}
    batches = {"sequence": job.sequence, "batch_size": job.batch_size, "held_out": job.held_out}
    return {**shape, **batches, "seed": job.options.seed}


def _check_same_run(earlier: Mapping[str, Any], job: Job) -> None:
    if job.tokens.digest != earlier["tokens"]["digest"]:
        raise CheckpointError(
            f"The data, or the model's tokenizer, is not what the run in {job.output} was trained on, so there is no "
            "place to go on from. Leave --data and --model out, or start a new run in another --output."
        )
    for name, value in _fixed(job).items():
        if (was := earlier["fixed"].get(name)) != value:
            raise ConfigError(
                f"{flag(name)} is {value}, but the run in {job.output} has {was}, and a resumed run keeps it. "
                f"Leave {flag(name)} out, or start a new run in another --output."
            )
    if job.resumed > job.steps:
        raise ConfigError(
            f"The run in {job.output} is at step {job.resumed}, past its end at {job.steps}. Raise --steps."
        )


def _introduce(job: Job, files: int, progress: Progress) -> None:
    options, config = job.options, job.options.config()
    epochs = job.steps * job.batch_size / (sequences_in(job.tokens.count, job.sequence) - job.held_out)
    digits = ".3g" if epochs < 100 else ",.0f"
    source = counted(files, "file") + ("" if options.data else " of Python's standard library")
    progress.say(f"Model   {options.model or 'the built-in GPT'}, {counted(job.shape.parameters, 'parameter')}")
    progress.say(
        f"Data    {counted(job.tokens.count, 'token')} from {source}, {counted(job.held_out, 'sequence')} held out"
    )
    progress.say(
        f"Steps   {job.steps:,} of {job.batch_size} x {job.sequence} tokens ({epochs:{digits}} epochs), lr {job.lr:.3g}"
    )
    mesh = Mesh.of(job.ranks, config.pipeline_parallel, config.tensor_parallel)
    progress.say(
        f"Ranks   {mesh} on {'GPU' if job.gpu else 'CPU'}, stage {config.stage}, "
        f"{config.precision or 'the precision of the weights'}"
    )
    progress.say(f"Output  {job.output}" + (f", from its checkpoint of step {job.resumed}" if job.resumed else ""))
    if job.batch_size < job.data_ranks:
        progress.say(f"warning: --batch-size {job.batch_size} leaves some of the {job.data_ranks} ranks without work.")
