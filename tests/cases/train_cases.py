"""Small jobs for the tests of `naught train`, and the plain PyTorch loop that they must match."""

import io
import json
from pathlib import Path

import torch

import naught
from naught.console.progress import Progress
from naught.train.data.batches import SampleOrder, Sequences
from naught.train.loop import Run
from naught.train.models.gpt import GPT
from naught.train.prepare import prepared

# Eleven sequences of 16 bytes, the last one short, so that ranks and micro-batches hold unequal numbers of tokens.
TEXT = "".join(f"{i} squared is {i * i}.\n" for i in range(10))
TINY = {"layers": 2, "width": 32, "sequence": 16, "batch_size": 5, "held_out": 2, "precision": "fp32", "sample": 4}
RECIPES = sorted((Path(__file__).parents[2] / "examples").glob("*.yaml"))


def tiny(folder, **changes):
    """Return the flags of a job on the built-in GPT that takes no time."""
    data = Path(folder) / "text.txt"
    if not data.exists():
        data.write_text(TEXT)
    given = {**TINY, "data": [str(data)], "output": str(Path(folder) / "run"), "steps": 6, "device": "cpu", **changes}
    return {name: value for name, value in given.items() if value is not None}


def write_records(folder, records):
    """Return the --data of a file of JSON Lines."""
    (path := Path(folder) / "records.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    return [str(path)]


def deepspeed_file(folder, **keys):
    (path := Path(folder) / "ds.json").write_text(json.dumps(keys))
    return str(path)


def sgd(folder):
    """Return the --deepspeed for plain SGD at a constant rate, under which a wrong scale of the gradient shows."""
    constant = {"type": "ConstantLR", "params": {"factor": 1.0}}
    optimizer = {"type": "SGD", "params": {"lr": 0.1}}
    zero = {"stage": "auto"}
    return deepspeed_file(folder, optimizer=optimizer, scheduler=constant, gradient_clipping=0, zero_optimization=zero)


def as_arguments(given):
    words = []
    for name, value in given.items():
        values = [] if value is True else value if isinstance(value, list) else [value]
        words += ["--" + name.replace("_", "-"), *map(str, values)]
    return words


def prepare(given, ranks=None):
    with prepared(given, Progress(silent=True), ranks) as job:
        return job


def run_job(job, stop_after=None):
    """Be a rank of `job`, as if SIGTERM came during step `stop_after`. Return what was printed."""
    screen = io.StringIO()
    run = Run(job, Progress(screen))
    try:
        run.train(lambda: 15 if run.step == stop_after else 0)
    finally:
        naught.close(run.model)
    return screen.getvalue()


def train(given, stop_after=None):
    return run_job(prepare(given), stop_after)


def metrics(given, name="loss"):
    lines = (Path(given["output"]) / "metrics.jsonl").read_text().splitlines()
    return [row[name] for row in map(json.loads, lines) if name in row]


def plain_run(job):
    """Train the built-in GPT on whole batches with PyTorch alone. Return the model and what a job would record."""
    options = job.options
    torch.manual_seed(options.seed)
    model = GPT(options.layers, options.width)
    matrices, others = ([p for p in model.parameters() if p.ndim == ndim] for ndim in (2, 1))
    groups = [{"params": matrices, "weight_decay": options.weight_decay}, {"params": others, "weight_decay": 0.0}]
    optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.95))
    sequences = Sequences(Path(job.output) / "tokens", job.tokens, job.sequence)
    order = SampleOrder(len(sequences), job.held_out, options.seed)

    def loss_on(indices):
        batch = sequences.batch(indices)
        return torch.nn.functional.cross_entropy(model(batch.inputs).flatten(0, 1), batch.labels.flatten())

    record = {"loss": [], "grad_norm": []}
    for step in range(job.steps):
        for group in optimizer.param_groups:
            group["lr"] = job.learning_rate(step + 1)
        loss = loss_on(order.take(step * job.batch_size, job.batch_size))
        loss.backward()
        record["loss"].append(loss.item())
        record["grad_norm"].append(torch.nn.utils.clip_grad_norm_(model.parameters(), options.clip).item())
        optimizer.step()
        optimizer.zero_grad()
    return model, {**record, "held_out_loss": [loss_on(order.held_out).item()]}


def assert_matches_plain_run(given, job):
    for name, expected in plain_run(job)[1].items():
        torch.testing.assert_close(metrics(given, name), expected, rtol=1e-5, atol=1e-5, msg=f"{name}: {{}}".format)
