"""Prints a summary of a job, and for --dry-run a preview of its data."""

from __future__ import annotations

import itertools

from naught.console.progress import Progress, counted, printable
from naught.mesh import Mesh
from naught.train.data.reading import Preview, ReadResult
from naught.train.data.tokenizer import Tokenizer
from naught.train.data.tokens import Tokens
from naught.train.job import Job


def print_summary(job: Job, progress: Progress) -> None:
    options, config, shape, tokens = job.options, job.options.config(), job.shape, job.tokens
    adapters = f", of which LoRA of rank {options.lora} trains {shape.trained:,}" if options.lora else ""
    progress.say(f"Model   {options.model or 'the built-in GPT'}, {counted(shape.parameters, 'parameter')}{adapters}")
    source = counted(tokens.files, "file") + ("" if options.data else " of Python's standard library")
    measured = counted(job.measured, "sequence") + (" of --eval-data" if job.eval_tokens else " held out")
    progress.say(f"Data    {counted(tokens.count, 'token')} from {source}, {measured}")
    if tokens.records:
        progress.say(f"        {_records(tokens)}")
    if job.padding is not None:
        progress.say(f"        packed into {counted(job.rows, 'sequence')}, with {job.padding:.1%} padding")
    epochs = job.steps * job.batch_size / job.rows
    rows = f"{job.batch_size} x {'up to ' * bool(tokens.examples)}{job.sequence} tokens"
    named = [part.name for part in (job.optimizer, job.scheduler) if part]
    named += [options.optimizer] * (options.optimizer.lower() != "adamw")
    rate = ", ".join([f"lr {job.lr:.3g}", *named])
    progress.say(f"Steps   {job.steps:,} of {rows} ({epochs:{'.3g' if epochs < 100 else ',.0f'}} epochs), {rate}")
    mesh = Mesh.configured(job.ranks, config)
    progress.say(
        f"Ranks   {mesh} on {'GPU' if job.gpu else 'CPU'}, stage {config.stage}, "
        f"{config.precision or 'the precision of the weights'}"
    )
    if not options.dry_run:
        progress.say(f"Output  {job.output}" + (f", from its checkpoint of step {job.resumed}" if job.resumed else ""))
    if job.batch_size < job.data_ranks:
        progress.say(f"warning: --batch-size {job.batch_size} leaves some of the {job.data_ranks} ranks without work.")


def _records(tokens: Tokens) -> str:
    kinds = ", ".join(
        f"{count:,} {kind}" if len(tokens.records) > 1 else kind for kind, count in tokens.records.items()
    )
    line = f"{counted(sum(tokens.records.values()), 'record')} ({kinds})"
    if tokens.examples:
        line += f", {counted(tokens.examples, 'example')}, {counted(tokens.in_answers, 'token')} in their answers"
    return line


def print_preview(read: ReadResult, job: Job, tokenizer: Tokenizer, progress: Progress) -> None:
    """Show the first example and the first text, decoded from the tokens that the model would get."""

    def show(first: Preview, what: str) -> None:
        text = tokenizer.decode(first.marked.tokens[: job.sequence + 1].tolist(), specials=True)
        progress.say(f"\nThe first {what}, from {first.place}, as the model sees it:")
        progress.say("\n".join(f"  | {line}" for line in printable(text).split("\n")))

    if read.first_example:
        show(read.first_example, "example")
        tokens, answers = read.first_example.marked
        progress.say(f"The loss is on {int(answers.sum()):,} of its {len(tokens):,} tokens:")
        for counts, run in itertools.groupby(zip(tokens.tolist(), answers, strict=True), key=lambda pair: pair[1]):
            if counts:
                progress.say(f"  {tokenizer.decode([token for token, _ in run], specials=True)!r}")
    if read.first_text:
        show(read.first_text, "text")
        progress.say("The loss is on all of it.")
