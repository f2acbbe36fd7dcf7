"""Each public call twice: as plain PyTorch makes it for all ranks at once, and as one rank makes it with naught."""

import contextlib
import copy
import math
import os
import warnings

import torch
import torch.distributed as dist

import naught

DTYPES = {None: torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
# As a fraction of the largest value that is observed together. In half precision it is four roundings: masters that
# differ in their last bit now and then round to different weights.
TOLERANCES = {None: 1e-5, "fp16": 4 * 2**-11, "bf16": 4 * 2**-8}
TIMEOUT = 30  # seconds, which is what each step of shrinking a hang costs


class Player:
    """One model with its optimizers. `ranks` are the data ranks whose batches this process works through."""

    def __init__(self, spec, seed, session):
        self.spec, self.seed, self.session = spec, seed, session
        self.net, self.optimizers = spec.build(seed)
        # Weights are compared as their distance from these, or a wrong update would be lost in their size.
        self.origin = {name: value.detach().clone() for name, value in self.net.named_parameters()}
        self.saved = None
        # Gradients that are summed in half precision are rounded again with every micro-batch.
        self.tolerance = TOLERANCES[spec.precision] * (2 if spec.precision and spec.half_gradients else 1)
        self.prepare()
        for index in spec.frozen:
            self.net.part(index).requires_grad_(False)
        self.shard(spec.layout)

    def prepare(self):
        pass

    def with_gradients(self, module):
        return [parameter for parameter in module.parameters() if parameter.grad is not None]

    def shard(self, layout):
        self.layout = layout = self.spec.adapted(layout)
        self.pipelined = layout.count("pipeline_parallel") > 1
        self.data_size = self.session.size // (layout.count("tensor_parallel") * layout.count("pipeline_parallel"))
        if self.spec.precision and layout.count("tensor_parallel") > 1:  # A split layer rounds each partial sum.
            self.tolerance = 4 * TOLERANCES[self.spec.precision]


class PlainPlayer(Player):
    """The oracle. In half precision its parameters are the fp32 masters, which each forward casts."""

    def prepare(self):
        # The mean over ranks is taken here, in fp32: dividing the loss would change every rounding in backward.
        for parameter in self.net.parameters():
            parameter.register_hook(lambda gradient: gradient / len(self.ranks))

    def shard(self, layout):
        super().shard(layout)
        self.ranks = range(self.data_size)

    def forward(self, x, path=None, reentrant=None):
        if self.spec.precision is None:
            return self.net(x, path)
        dtype = DTYPES[self.spec.precision]
        weights = {name: value.to(dtype) for name, value in self.net.named_parameters()}
        return torch.func.functional_call(self.net, weights, (x.to(dtype), path)).float()

    def backward(self, loss, others=(), **options):
        loss.backward(**options)

    def forward_backward(self, loss_of, batches):
        losses = [loss_of(batch) for batch in batches]
        for loss in losses if torch.is_grad_enabled() else ():
            self.backward(loss / len(losses))
        return torch.stack(losses).mean() if losses else None

    def clip(self, module, max_norm):
        return torch.nn.utils.clip_grad_norm_(module.parameters(), max_norm)

    def step(self, optimizer):
        if all(each.grad is None or each.grad.isfinite().all() for each in self.net.parameters()):
            optimizer.step()

    def gradient(self, parameter):
        return parameter.grad

    def weights(self):
        return self.net.state_dict()

    @contextlib.contextmanager
    def gathered(self, module):
        """Only elements that change in the compute precision reach the masters."""
        dtype, masters = DTYPES[self.spec.precision], {each: each.data for each in module.parameters()}
        for parameter, master in masters.items():
            parameter.data = master.to(dtype).float().clone()
        yield
        for parameter, master in masters.items():
            parameter.data = torch.where(parameter.data == master.to(dtype).float(), master, parameter.data)

    def save(self, background):
        self.saved = copy.deepcopy([each.state_dict() for each in (self.net, *self.optimizers)])

    def load(self, layout):
        for each, state in zip((self.net, *self.optimizers), copy.deepcopy(self.saved), strict=True):
            each.load_state_dict(state)
        self.net.zero_grad()
        if layout is not None:
            self.shard(layout)

    def serve(self):
        pass

    def all_reduce(self, values):
        return sum(values)

    def close(self):
        pass


class ShardedPlayer(Player):
    def shard(self, layout):
        super().shard(layout)
        fields = self.spec.config(self.layout, self.session.folder) | self.session.fields
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*(no bf16 instructions|changes nothing in this job)")
            naught.shard(self.net, self.optimizers, timeout=TIMEOUT, **fields)
        self.ranks = [naught.data_rank(self.net)]

    def forward(self, x, path=None, reentrant=None):
        return self.net(x, path, reentrant).float()

    def backward(self, loss, others=(), **options):
        naught.backward([self.net, *(other.net for other in others)] if others else self.net, loss, **options)

    def forward_backward(self, loss_of, batches):
        return naught.forward_backward(self.net, lambda net, batch: loss_of(batch), batches)

    def clip(self, module, max_norm):
        return naught.clip_grad_norm_(module, max_norm)

    def step(self, optimizer):
        optimizer.step()

    def with_gradients(self, module):
        naught.clip_grad_norm_(module, math.inf)  # a rank without a micro-batch cannot know that the others have one
        return super().with_gradients(module)

    gradient = staticmethod(naught.full_grad)
    gathered = staticmethod(naught.gathered)

    def weights(self):
        return naught.full_state_dict(self.net)

    def save(self, background):
        self.saved = os.path.join(self.session.folder, f"checkpoint{self.seed}")
        naught.save(self.saved, self.net, self.optimizers, background=background)

    def load(self, layout):
        trainable = [each.requires_grad for each in self.net.parameters()]
        if layout is not None:
            self.close()
            self.net, self.optimizers = self.spec.build(self.seed + 100)
            self.shard(layout)
        naught.load(self.saved, self.net, self.optimizers)
        for parameter, flag in zip(self.net.parameters(), trainable, strict=True):
            parameter.requires_grad = flag

    def serve(self):
        with naught.uneven(self.net):
            pass

    def all_reduce(self, values):
        total = sum(values)
        dist.all_reduce(total)
        return total

    def close(self):
        naught.close(self.net)
