"""The training loop, as each rank runs it."""

from __future__ import annotations

import contextlib
import math
import re
import resource
import shlex
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

import naught
from naught import hardware
from naught.api import clip_gradients
from naught.console.progress import Meter, Progress, duration, printable
from naught.engine.lookup import engine_of
from naught.errors import CheckpointError
from naught.memory.pinned import HostCopy, to_device
from naught.sizes import in_bytes
from naught.train.card import model_card
from naught.train.data.batches import IGNORED, SampleOrder, Sequences, TokenBatch
from naught.train.data.chat import Chats
from naught.train.data.packing import Packs
from naught.train.job import Job
from naught.train.metrics import INITIAL_LOSS, Metrics
from naught.train.models.language import sampled
from naught.train.models.selection import open_model
from naught.train.output import COMPANIONS, Output, bytes_under, write_unless_edited
from naught.train.throughput import Operations, peak_flops
from naught.train.updates import Updates
from naught.zero.scopes import find_scopes

_PROMPT_TOKENS = 16


def peak_memory(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    # On Linux, getrusage would count the launcher's peak too.
    if sys.platform == "linux" and (peak := re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())):
        return 1024 * int(peak[1])
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


class Run:
    """One rank's part in a job. Every rank calls every method."""

    def __init__(self, job: Job, progress: Progress) -> None:
        self.job, self.options, self.progress = job, job.options, progress
        self.device = hardware.compute_device(job.options.config().device, ())
        if job.gpu:
            torch.cuda.set_device(self.device)
        self.output = Output(job.output)
        self.sequences = Sequences(self.output.tokens, job.tokens, job.sequence)
        self.order = SampleOrder(len(self.sequences), job.held_out, job.options.seed)
        self._measured = self.sequences, self.order.held_out
        if job.eval_tokens:
            self._measured = Sequences(self.output.eval_tokens, job.eval_tokens, job.sequence), [*range(job.measured)]
        self._packs = None
        if self.options.pack:
            lengths = job.tokens.lengths(self.output.tokens)
            self._packs = Packs(job.tokens.windows(job.sequence), lengths, job.sequence, job.held_out)
            self.order = SampleOrder(len(self._packs), 0, job.options.seed)
        with progress.task("Loading the model"):
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # They were shown when the job was prepared.
                self.language = open_model(job.options)
            self.model = self.language.module.train()
            self.updates = Updates(job, self.model)
            self._operations, config = Operations(self.model, job.shape), job.options.config()
            for scope in find_scopes([("", self.model)], config.units) if self.options.compile else ():
                if scope.is_block:
                    scope.module.forward = torch.compile(scope.module.forward)
            naught.shard(self.model, self.updates.optimizers, config)
        self.rank = dist.get_rank() if dist.is_initialized() else 0
        self.step = job.resumed
        with self.updates.keeping_options():
            saved: dict[str, Any] = self._load(job.resumed) if job.resumed else {"updates": 0}
        self.updates.begin(saved["updates"])
        # The latest held-out loss, and under --keep-best the lowest with its step.
        self._loss: float | None = saved.get("held_out_loss")
        self._best: tuple[float, int] | None = saved.get("best") if self.options.keep_best else None
        if self._best and self._best[1] not in self.output.saved_steps():
            self._best = None
        self.metrics = Metrics(job, self.output) if self.rank == 0 else None
        self._peak = peak_flops(self.device, config.precision != "fp32")
        self._positions = 0  # In the latest step, without padding.

    def train(self, stop_signal: Callable[[], int]) -> int:
        """Train to the last step and export, or save and return the signal that stopped some rank."""
        job, options = self.job, self.options
        initial = {INITIAL_LOSS: self.held_out_loss()} if job.measured and not job.resumed else {}
        if initial:
            self.progress.say(f"Held-out loss before training: {initial[INITIAL_LOSS]:.4f}")
        stop, seconds, positions = 0, 0.0, 0.0
        while self.step < job.steps and not stop:
            metrics, stop = self._take_step(stop_signal)
            last, done = self.step == job.steps, self.step - job.resumed
            # The first step includes warm-up, so the second replaces it in the average.
            weight = 1 / min(max(done - 1, 1), 50)
            seconds += (metrics["seconds"] - seconds) * weight
            positions += (self._positions - positions) * weight
            self._show(metrics, seconds, positions, force=last or done == 1)
            best, self._loss = False, None
            if job.measured and (last or (_due(self.step, options.eval_every) and not stop)):
                self._loss = metrics["held_out_loss"] = self.held_out_loss()
                self.progress.say(f"Held-out loss after step {self.step}: {self._loss:.4f}")
                if best := options.keep_best and self._loss < (self._best[0] if self._best else math.inf):
                    self._best = self._loss, self.step
            if self.metrics:
                self.metrics.add(metrics | initial if done == 1 else metrics)
            if stop or best or _due(self.step, options.save_every) or (last and options.save_every):
                self.save()
        if self.metrics:
            self.metrics.flush()
            self.metrics.close()
        if self.step < job.steps:
            self.progress.say(f"Stopped. To go on: naught train --resume --output {shlex.quote(job.output)}")
            return stop
        if self._best and self._best[1] != self.step:
            self._loss, self.step = self._best
            self.progress.say(f"The held-out loss was lowest after step {self.step}, so that is the model to export.")
            self._load(self.step)
        self.export()
        # Generation would compile each block again for its cache.
        with torch.compiler.set_stance("force_eager") if options.compile else contextlib.nullcontext():
            self.sample()
        return 0

    def _take_step(self, stop_signal: Callable[[], int]) -> tuple[dict[str, float], int]:
        job, start = self.job, time.perf_counter()
        rows = self.order.take(self.step * job.batch_size, job.batch_size)
        batch = self.sequences.packed(self._packs[row] for row in rows) if self._packs else self.sequences.batch(rows)
        self.step += 1
        self._seed(self.step, naught.data_rank(self.model))
        self._positions = int(batch.lengths.sum())
        rate = self.updates.set_rate(self.step)
        # The norm is the step's one wait for a GPU, and the loss has reached the host by then.
        loss = HostCopy(self._share_of_loss(batch, batch.tokens))
        norm = clip_gradients(self.model, self.options.clip or math.inf)
        self.updates.step()
        losses, signals, memory = self._exchange(float(loss.get()), stop_signal(), peak_memory(self.device))
        seconds = time.perf_counter() - start
        metrics = {
            "step": self.step,
            "loss": float(losses.mean()),
            "lr": rate,
            "grad_norm": norm,
            "tokens": batch.tokens,
            "seconds": round(seconds, 6),
            "memory": int(memory.max()),
            "tokens_per_second": round(self._positions / seconds, 1),
            "tflops": (flops := self._operations.of(batch) / seconds / job.ranks) / 1e12,
        }
        if self._peak:
            metrics["mfu"] = flops / self._peak
        if not math.isfinite(norm):
            metrics["skipped"] = True
        else:
            self.updates.count()
        return metrics, int(signals.max())

    def _share_of_loss(self, batch: TokenBatch, tokens: int) -> torch.Tensor:
        """Run this rank's rows. The mean over ranks of the result, as of the gradient, is a mean over `tokens`."""
        ranks = naught.data_size(self.model)
        parts = batch.split(naught.data_rank(self.model), ranks, self.job.micro_batch)

        def weighted(model: torch.nn.Module, part: TokenBatch) -> torch.Tensor:
            # The labels stay on the CPU, where the loss can check and filter them without waiting for a GPU.
            positions = None if part.positions is None else to_device(part.positions, self.device)
            on_device = TokenBatch(to_device(part.inputs, self.device), part.labels, positions)
            return self.language.loss(on_device) * (ranks * len(parts) * part.tokens / tokens)

        mean = naught.forward_backward(self.model, weighted, parts)
        return mean if parts else torch.zeros(())

    def held_out_loss(self) -> float:
        (sequences, held_out), rows = self._measured, self.job.batch_size
        batches = [held_out[start : start + rows] for start in range(0, len(held_out), rows)]
        tokens = sum(sequences.batch(indices).tokens for indices in batches)
        self.model.eval()
        with self.progress.task("Measuring the held-out loss"), torch.no_grad(), naught.uneven(self.model):
            loss = sum(float(self._share_of_loss(sequences.batch(indices), tokens)) for indices in batches)
        self.model.train()
        return float(self._exchange(loss)[0].mean())

    def _seed(self, *key: int) -> None:
        # Dropout is a function of the step, so it resumes under any number of ranks.
        torch.manual_seed(int(np.random.SeedSequence([self.options.seed, *key]).generate_state(1, np.uint64)[0]))

    def _exchange(self, *values: float) -> torch.Tensor:
        """Return a row for each value, with a column for each rank."""
        table = torch.zeros(len(values), self.job.ranks, dtype=torch.float64)
        table[:, self.rank] = torch.tensor(values, dtype=torch.float64)
        control = engine_of(self.model).groups.world.control
        control.doing = f"the end of step {self.step}"
        control.all_reduce(table)
        return table

    def _show(self, metrics: dict[str, float], seconds: float, positions: float, force: bool) -> None:
        steps = self.job.steps
        details = (
            f"loss {metrics['loss']:.4f}  {positions / seconds:,.0f} tokens/s  "
            f"{in_bytes(metrics['memory'])}  {duration((steps - self.step) * seconds)} left"
        )
        self.progress.status(f"step {self.step:>{len(str(steps))}}/{steps}", self.step / steps, details, force)

    def _load(self, step: int) -> dict[str, Any]:
        folder = self.output.checkpoint(step)
        try:
            with self.progress.task(f"Loading {folder}"):
                return naught.load(folder, self.model, self.updates.optimizers)
        except CheckpointError as error:
            if len(self.output.saved_steps()) < 2:
                raise
            raise CheckpointError(f"{error} To resume from the checkpoint before it, delete {folder}.") from error

    def save(self) -> None:
        folder = self.output.checkpoint(self.step)
        if self.metrics:
            self.metrics.flush()
        # An fp32 value and two moments for each parameter that is trained. A resumed run reads the rest from --model.
        total = 12 * (self.job.shape.trained or self.job.shape.parameters)
        extra = {"step": self.step, "updates": self.updates.made, "held_out_loss": self._loss, "best": self._best}
        with self._writing(f"Saving {folder}", total) as unfinished:
            naught.save(unfinished, self.model, self.updates.optimizers, extra, frozen=not self.options.lora)
            self._exchange(0)
            if self.rank == 0:
                self.language.save_companions(unfinished / COMPANIONS)
                self.output.finish(folder)
                self.output.prune(self.options.keep, self._best[1] if self._best else None)
        self.progress.say(f"Saved {folder}")

    def export(self) -> None:
        output, adapter = self.output, bool(self.options.lora)
        target = output.adapter if self.options.merge else output.model
        with self._writing(f"Exporting {target}") as unfinished:
            naught.export(unfinished, self.model)
            self._exchange(0)
            if self.rank == 0:
                self._finish_export(target, adapter)
        self.progress.say(f"Exported the {'adapter' if adapter else 'model'} to {target}")
        if self.options.merge:
            with self._writing(f"Merging into {output.model}") as unfinished:
                if self.rank == 0:
                    from naught.train.models.pretrained import write_merged  # transformers is optional

                    write_merged(self.options, target, unfinished)
                    self._finish_export(output.model, adapter=False)
            self.progress.say(f"Exported the merged model to {output.model}")

    def _finish_export(self, target: Path, adapter: bool) -> None:
        self.language.save_companions(self.output.unfinished)
        self.output.finish_export(target)
        write_unless_edited(target / "README.md", model_card(self.job, adapter, self.step, self._loss), "<!-- {} -->")

    @contextlib.contextmanager
    def _writing(self, label: str, total: int = 0) -> Iterator[Path]:
        """Yield the folder that all ranks write to, and wait until rank 0 has put it in its place."""
        with self.progress.task(label, Meter(total, lambda: bytes_under(self.output.unfinished))):
            yield self.output.unfinished
            self._exchange(0)

    def sample(self) -> None:
        options, tokenizer = self.options, self.language.tokenizer
        count = options.sample if options.sample is not None else (48 if options.model else 240)
        prompt = self._prompt()
        if context := self.job.shape.context:
            prompt = prompt[-max(context // 2, context - count) :]
            count = min(count, context - len(prompt))
        if not count:
            return
        self.model.eval()
        self._seed(0)
        with self.progress.task("Sampling"), torch.no_grad(), naught.uneven(self.model):
            if options.config().pipeline_parallel > 1:
                prompt = self._generate_in_pipeline(prompt, count)
            elif naught.data_rank(self.model) == 0:
                prompt = self.language.generate(torch.tensor([prompt], device=self.device), count)[0].tolist()
        self.progress.say("Sample:\n" + printable(tokenizer.decode(prompt)))

    def _prompt(self) -> list[int]:
        text, tokenizer = self.options.prompt, self.language.tokenizer
        if text is None:
            # The last sequence is an example if there are any, and the model gets it up to its first answer.
            sequences, held_out = self._measured
            first = sequences.batch(held_out[-1:] or [len(sequences) - 1])
            question = int((first.labels[0] != IGNORED).nonzero()[0])
            return first.inputs[0, : question + 1 if question else _PROMPT_TOKENS].tolist()
        if not self.job.tokens.examples:
            return [*tokenizer.opening, *tokenizer.encode([text])[0]]
        chats = Chats(tokenizer)
        return [*chats.opening, *tokenizer.encode([chats.question(text, self.job.tokens.continued)])[0]]

    def _generate_in_pipeline(self, tokens: list[int], count: int) -> list[int]:
        """A pipeline broadcasts only its loss, so the next token is returned as the loss."""

        def choose(model: torch.nn.Module, row: torch.Tensor) -> torch.Tensor:
            return sampled(self.language.next_logits(row)).float()

        for _ in range(count):
            row = torch.tensor([tokens], device=self.device)
            tokens = [*tokens, int(naught.forward_backward(self.model, choose, [row]))]
            if tokens[-1] in self.language.tokenizer.closing:
                break
        return tokens


def _due(step: int, every: int) -> bool:
    return every > 0 and step % every == 0
