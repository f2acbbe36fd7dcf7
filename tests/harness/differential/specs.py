"""Random models, optimizers and `Config` fields, as plain data that prints as Python."""

import dataclasses

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import naught
from harness.models import Block

INPUTS = 5


class Spec:
    """A frozen dataclass whose defaults are its simplest values: shrinking tries them, and `repr` leaves them out."""

    def __init_subclass__(cls):
        dataclasses.dataclass(frozen=True, repr=False)(cls)

    def changed(self):
        return [field for field in dataclasses.fields(self) if getattr(self, field.name) != field.default]

    def __repr__(self):
        return f"{type(self).__name__}({', '.join(f'{f.name}={getattr(self, f.name)!r}' for f in self.changed())})"


def on_grid(values):
    """Round to values that bf16 and fp16 both hold, so that every precision starts from the same weights."""
    return (values.clamp(-1, 1) * 128).round() / 128


class Dense(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.linear = nn.Linear(width, width)

    def forward(self, x):
        return x + torch.tanh(self.linear(x))


class Gate(nn.Module):
    """Parameters that are read directly, one smaller than the number of ranks, and one that is never used."""

    def __init__(self, width):
        super().__init__()
        self.gain, self.shift = nn.Parameter(torch.rand(())), nn.Parameter(torch.rand(width))
        self.unused = nn.Parameter(torch.rand(3))

    def forward(self, x):
        return x + self.gain * torch.tanh(x + self.shift)


BLOCKS = {"dense": Dense, "mlp": Block, "gate": Gate}


class Net(nn.Module):
    """Maps INPUTS values to as many, so that one model can feed another."""

    def __init__(self, spec):
        super().__init__()
        self.first = nn.Linear(INPUTS, spec.width)
        self.blocks = nn.ModuleList(BLOCKS[kind](spec.width) for kind in spec.blocks)
        self.last = nn.Linear(spec.width, INPUTS)
        dense = [block for block in self.blocks if isinstance(block, Dense)]
        if spec.tied and len(dense) > 1:
            dense[-1].linear.weight = dense[0].linear.weight
        self.reads_first = spec.reads_first
        for parameter in self.parameters():
            parameter.data = on_grid(parameter.data)

    def forward(self, x, path=None, reentrant=None):
        x = self.first(x)
        for block in self.blocks if path is None else [self.blocks[index % len(self.blocks)] for index in path]:
            checkpointed = reentrant is not None and x.requires_grad
            x = checkpoint(block, x, use_reentrant=reentrant) if checkpointed else block(x)
        return self.last(x) + x @ self.first.weight if self.reads_first else self.last(x)

    def part(self, index):
        """The whole model for None, else a module other than the last, which so always has a gradient."""
        return self if index is None else [self.first, *self.blocks][index % (1 + len(self.blocks))]


class NormalizedSGD(torch.optim.Optimizer):
    """An optimizer that naught does not know, and whose update is wrong on a part of a tensor."""

    def __init__(self, params):
        super().__init__(params, {"lr": 0.05})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for parameter in (each for each in group["params"] if each.grad is not None):
                average = self.state[parameter].setdefault("average", torch.zeros_like(parameter))
                average.mul_(0.5).add_(parameter.grad / (1 + parameter.grad.norm()))
                parameter.sub_(group["lr"] * average)


OPTIMIZERS = {
    "sgd": lambda params: torch.optim.SGD(params, lr=0.02, momentum=0.5, weight_decay=0.1),
    # A small eps would magnify rounding, and hide the gradient's scale.
    "adamw": lambda params: torch.optim.AdamW(params, lr=0.02, eps=0.3, weight_decay=0.1),
    "normalized": NormalizedSGD,
}
UNITS = {"linear": nn.Linear, "root": Net}

# The values that are drawn for each field of `Config`, beside its default.
LAYOUT_FIELDS = {
    "stage": (0, 1, 2, 2),
    "units": tuple(UNITS),
    "recompute": (True, 0.5),
    "offload_optimizer": ("cpu", "disk"),
    "offload_parameters": ("cpu", "disk"),
    "offload_activations": ("cpu", "disk"),
    "replicas": (2,),
    "keep_gathered": (300, 10**6),
    "host_copy": (True,),
    "elementwise": (False,),
    "tensor_parallel": (2,),
    "partition_activations": (True,),
    "pipeline_parallel": (2,),
    "schedule": ("1f1b", "interleaved", "breadth-first", "rounds"),
    "chunks": (1, 2),
    "round_size": (1, 2, 3),
}
TENSOR_FIELDS = "tensor_parallel", "partition_activations"
PIPELINE_FIELDS = "pipeline_parallel", "schedule", "chunks", "round_size"
# How often a field is set, where that is not 0.15. Those that need another field are mostly drawn in vain.
CHANCES = {"stage": 0.6, "tensor_parallel": 0.3, "pipeline_parallel": 0.3}


class Layout(Spec):
    """The fields of `Config` that change only where things are kept and computed, as pairs of name and value."""

    fields: tuple = ()

    @classmethod
    def draw(cls, random, size):
        while True:
            names = [name for name in LAYOUT_FIELDS if random.random() < CHANCES.get(name, 0.15)]
            layout = cls(tuple((name, random.choice(LAYOUT_FIELDS[name])) for name in names))
            if layout.fits(size):
                return layout

    def fits(self, size):
        try:
            naught.Config(**self.config("folder"))
        except naught.ConfigError:
            return False
        return size % (self.count("replicas") * self.count("tensor_parallel") * self.count("pipeline_parallel")) == 0

    def count(self, name):
        return dict(self.fields).get(name, 1)

    def config(self, folder):
        fields = dict(self.fields)
        if "disk" in fields.values():
            fields["offload_folder"] = folder
        if "units" in fields:
            fields["units"] = UNITS[fields["units"]]
        return fields


class Model(Spec):
    blocks: tuple = ("dense",)
    width: int = 4
    tied: bool = False  # two blocks share a weight
    reads_first: bool = False  # the first layer's weight is read again, outside its module
    frozen: tuple = ()  # parts that are frozen at `shard`
    optimizers: tuple = ("sgd",)  # they take the parameters in turn
    precision: str | None = None
    half_gradients: bool = False
    growing_scale: bool = False
    layout: Layout = Layout()

    @classmethod
    def draw(cls, random, size):
        precision = random.choice([None, None, None, "bf16", "fp16"])
        return cls(
            blocks=tuple(random.choices(list(BLOCKS), [3, 2, 1], k=random.randint(1, 5))),
            width=random.randint(4, 9),
            tied=random.random() < 0.25,
            reads_first=random.random() < 0.2,
            frozen=tuple(random.sample(range(6), random.choice([0, 0, 0, 1, 2]))),
            optimizers=tuple(random.choices(list(OPTIMIZERS), [3, 2, 1], k=random.choice([1, 1, 1, 2]))),
            precision=precision,
            half_gradients=precision is not None and random.random() < 0.3,
            growing_scale=precision == "fp16" and random.random() < 0.5,
            layout=Layout.draw(random, size),
        )

    def build(self, seed):
        torch.manual_seed(seed)
        net = Net(self)
        parameters, count = list(net.parameters()), len(self.optimizers)
        return net, [OPTIMIZERS[name](parameters[index::count]) for index, name in enumerate(self.optimizers)]

    def adapted(self, layout):
        """The layout without the parts that naught refuses for this model, by its documented rules."""
        fields = dict(layout.fields)
        if "normalized" in self.optimizers or "elementwise" in fields:
            fields = {name: value for name, value in fields.items() if name not in TENSOR_FIELDS}
        if "units" in fields or len(self.blocks) < layout.count("pipeline_parallel") * layout.count("chunks"):
            fields = {name: value for name, value in fields.items() if name not in PIPELINE_FIELDS}
        return Layout(tuple(fields.items()))

    def config(self, layout, folder):
        fields = layout.config(folder) | {"precision": self.precision}
        if layout.count("tensor_parallel") > 1:
            fields["tensor_plan"] = {"last": "rowwise_split_input"}
            for index in (index for index, kind in enumerate(self.blocks) if kind == "mlp"):
                fields["tensor_plan"] |= {f"blocks.{index}.up": "colwise", f"blocks.{index}.down": "rowwise"}
        if self.precision and self.half_gradients:
            fields["grad_precision"] = self.precision
        if self.precision == "fp16":  # Neither gets near an overflow, so the oracle needs no scale.
            fields["loss_scale"] = naught.LossScale(initial=4, window=4) if self.growing_scale else 32
        return fields
