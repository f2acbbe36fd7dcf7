"""What a random program is made of.

To add an operation, subclass `Operation`: its fields with their simplest values as defaults, `draw` and `run`. It must
be valid in any state and for any number of models and ranks, since shrinking deletes whatever lies around it. Where
naught's call is not PyTorch's, give both players a method.
"""

import copy
import math
import warnings

import torch

from harness.differential.specs import Layout, Spec, on_grid


def maybe(random, chance, value):
    return value if random.random() < chance else None


class Operation(Spec):
    model: int = 0
    weight = 1  # how often it is drawn, against the others

    @classmethod
    def draw(cls, random, size):
        """Return the values of the fields other than `model`."""
        return {}

    def run(self, session, player):
        raise NotImplementedError

    def in_pipeline(self):
        """What runs instead, if anything, on a model that only `forward_backward` may call."""
        return self


def draw(random, size, kind=None, **fixed):
    kinds = Operation.__subclasses__()
    kind = kind or random.choices(kinds, [each.weight for each in kinds])[0]
    return kind(**{"model": random.randrange(2)} | kind.draw(random, size) | fixed)


class Batches(Spec):
    """How many micro-batches each rank has, and through which blocks they go. Both repeat over the ranks."""

    counts: tuple = (1,)
    paths: tuple = (None,)  # None is every block in order

    @classmethod
    def draw(cls, random, size):
        def path():
            return maybe(random, 0.8, tuple(random.choices(range(5), k=random.randint(0, 5))))

        uneven, differing = random.random() < 0.25, random.choice([0, 0, 0, 1, size])
        counts = [random.randint(0, 3) for _ in range(size)] if uneven else [random.choice([1, 1, 2, 3])]
        return cls(tuple(counts), tuple(path() for _ in range(differing)) or (None,))

    def of(self, session, rank):
        session.uneven |= len(set(self.counts)) > 1
        count, path = self.counts[rank % len(self.counts)], self.paths[rank % len(self.paths)]
        return [(*session.batch(rank, micro), path) for micro in range(count)]


def loss_of(player, batch, reentrant=None):
    x, y, path = batch
    return (player.forward(x, path, reentrant) - y).square().mean()


class Train(Operation):
    """Forward and backward of each micro-batch."""

    batches: Batches = Batches()
    reentrant: bool | None = None  # the kind of torch.utils.checkpoint around each block, if any
    twice: bool = False  # a second backward through the retained graph
    weight = 4

    @classmethod
    def draw(cls, random, size):
        reentrant = maybe(random, 0.15, random.random() < 0.5)
        return {"batches": Batches.draw(random, size), "reentrant": reentrant, "twice": random.random() < 0.1}

    def run(self, session, player):
        for rank in player.ranks:
            for batch in self.batches.of(session, rank):
                loss = loss_of(player, batch, self.reentrant)
                session.note(player, "losses", loss, rank)
                if self.twice:
                    player.backward(loss, retain_graph=True)
                player.backward(loss)

    def in_pipeline(self):
        return ForwardBackward(self.model, self.batches).in_pipeline()


class ForwardBackward(Operation):
    batches: Batches = Batches()
    evaluate: bool = False

    @classmethod
    def draw(cls, random, size):
        return {"batches": Batches.draw(random, size), "evaluate": random.random() < 0.2}

    def run(self, session, player):
        for rank in player.ranks:
            batches = self.batches.of(session, rank)
            with torch.set_grad_enabled(not self.evaluate):
                mean = player.forward_backward(lambda batch: loss_of(player, batch), batches)
            if batches:
                session.note(player, "mean loss", mean, rank)

    def in_pipeline(self):
        return ForwardBackward(self.model, Batches(self.batches.counts), self.evaluate)


class ForwardsThenBackwards(Operation):
    """All forwards, then other operations that leave the weights alone, then the backwards."""

    batches: Batches = Batches()
    between: tuple = ()
    backwards_in_reverse: bool = False
    weight = 2

    @classmethod
    def draw(cls, random, size):
        kinds = random.choices([ZeroGrad, ZeroGrad, AllReduce, Evaluate, Train, FullGrad], k=random.randint(0, 2))
        between = tuple(draw(random, size, kind) for kind in kinds)
        reverse = random.random() < 0.5
        return {"batches": Batches.draw(random, size), "between": between, "backwards_in_reverse": reverse}

    def run(self, session, player):
        losses = [loss_of(player, batch) for rank in player.ranks for batch in self.batches.of(session, rank)]
        session.run(self.between)
        session.uneven |= len(set(self.batches.counts)) > 1
        for loss in reversed(losses) if self.backwards_in_reverse else losses:
            player.backward(loss)

    def in_pipeline(self):
        return Loop(body=(*self.between, Train(self.model, self.batches)))


class Chain(Operation):
    """The other model's output, or else this one's own, is this model's input."""

    detached: bool = False  # as a teacher's is

    @classmethod
    def draw(cls, random, size):
        return {"detached": random.random() < 0.4}

    def run(self, session, player):
        other = session.player(self.model + 1)
        if other.pipelined or player.layout.count("tensor_parallel") != other.layout.count("tensor_parallel"):
            return
        player.tolerance = other.tolerance = max(player.tolerance, other.tolerance)
        for rank in player.ranks:
            x, y = session.batch(rank)
            with torch.set_grad_enabled(not self.detached):
                x = other.forward(x)
            player.backward(loss_of(player, (x, y, None)), [other] if other is not player else [])

    def in_pipeline(self):
        return None


class Evaluate(Operation):
    batches: Batches = Batches()
    mode: str = "no_grad"  # "enable_grad" is a forward that never gets its backward
    weight = 2

    @classmethod
    def draw(cls, random, size):
        mode = random.choice(["no_grad", "no_grad", "inference_mode", "enable_grad"])
        return {"batches": Batches.draw(random, size), "mode": mode}

    def run(self, session, player):
        for rank in player.ranks:
            for x, _, path in self.batches.of(session, rank):
                with getattr(torch, self.mode)():
                    output = player.forward(x, path)
                session.note(player, "outputs", output, rank, scale=2)

    def in_pipeline(self):
        return ForwardBackward(self.model, self.batches, evaluate=True).in_pipeline()


class Step(Operation):
    optimizer: int | None = None  # None is all of them
    weight = 3

    @classmethod
    def draw(cls, random, size):
        return {"optimizer": maybe(random, 0.2, random.randrange(2))}

    def run(self, session, player):
        everyone = player.optimizers
        for optimizer in everyone if self.optimizer is None else [everyone[self.optimizer % len(everyone)]]:
            player.step(optimizer)
        session.uneven = False


class ZeroGrad(Operation):
    through: str = "optimizers"
    part: int | None = None
    set_to_none: bool = True
    weight = 3

    @classmethod
    def draw(cls, random, size):
        through = random.choice(["optimizers", "optimizers", "one optimizer", "module", "module", "parameters"])
        return {
            "through": through,
            "part": maybe(random, 0.4, random.randrange(6)),
            "set_to_none": random.random() < 0.75,
        }

    def run(self, session, player):
        module = player.net.part(self.part)
        if self.through == "parameters":
            for parameter in module.parameters():
                parameter.grad = None
            return
        owners = {"optimizers": player.optimizers, "one optimizer": player.optimizers[-1:], "module": [module]}
        for owner in owners[self.through]:
            owner.zero_grad(set_to_none=self.set_to_none)


class Clip(Operation):
    max_norm: float = 0.5
    part: int | None = None

    @classmethod
    def draw(cls, random, size):
        return {"max_norm": random.choice([0.1, 0.5, math.inf]), "part": maybe(random, 0.25, random.randrange(6))}

    def run(self, session, player):
        session.note(player, "norm", player.clip(player.net.part(self.part), self.max_norm))
        session.uneven = False


class FullGrad(Operation):
    part: int | None = None

    @classmethod
    def draw(cls, random, size):
        return {"part": maybe(random, 0.5, random.randrange(6))}

    def run(self, session, player):
        parameters = player.net.part(self.part).named_parameters()
        session.note(player, "gradients", {name: player.gradient(parameter) for name, parameter in parameters})
        session.uneven = False


class FullStateDict(Operation):
    def run(self, session, player):
        weights = player.weights()
        session.note(player, "updates", {name: weights[name] - origin for name, origin in player.origin.items()})
        session.uneven = False


class ReloadStateDicts(Operation):
    """Read the state dicts as PyTorch gives them, and load them again, which must change nothing."""

    weight = 0.5

    def run(self, session, player):
        states = copy.deepcopy([each.state_dict() for each in (player.net, *player.optimizers)])
        session.note(player, "updates", {name: states[0][name].cpu() - start for name, start in player.origin.items()})
        for each, state in zip((player.net, *player.optimizers), states, strict=True):
            each.load_state_dict(state)
        session.uneven = False


class GatheredWrite(Operation):
    """Overwrite about half of the elements of a part, on every rank or on one."""

    part: int | None = None
    writer: int | None = None

    @classmethod
    def draw(cls, random, size):
        return {"part": maybe(random, 0.7, random.randrange(6)), "writer": maybe(random, 0.5, random.randrange(size))}

    def run(self, session, player):
        module, generator = player.net.part(self.part), torch.Generator().manual_seed(session.clock)
        names = {parameter: name for name, parameter in player.net.named_parameters()}
        with player.gathered(module), torch.no_grad():
            for parameter in module.parameters():
                values = on_grid(torch.rand(parameter.shape, generator=generator) - 0.5)
                chosen = torch.rand(parameter.shape, generator=generator) < 0.5
                player.origin[names[parameter]] = torch.where(chosen, values, player.origin[names[parameter]])
                if self.writer is None or self.writer % session.size in session.ranks:
                    parameter.copy_(torch.where(chosen.to(parameter.device), values.to(parameter), parameter))
        session.uneven = False


class TorchClip(Operation):
    """torch's own clipping, by a norm or by value."""

    order: float | None = 2.0
    part: int | None = None

    @classmethod
    def draw(cls, random, size):
        return {"order": random.choice([2.0, 1.0, math.inf, None]), "part": maybe(random, 0.25, random.randrange(6))}

    def run(self, session, player):
        parameters = player.with_gradients(player.net.part(self.part))
        # Clipping by value keeps the rounding errors of half precision, but hides the size that they are judged by.
        if self.order is not None or player.spec.precision:
            session.note(player, "norm", torch.nn.utils.clip_grad_norm_(parameters, 0.3, self.order or math.inf).cpu())
        elif parameters:
            torch.nn.utils.clip_grad_value_(parameters, 0.05)
        session.uneven = False


class Edit(Operation):
    """Halve a part's gradients, the optimizers' state for it, or its weights."""

    what: str = "gradients"
    part: int | None = None

    @classmethod
    def draw(cls, random, size):
        return {
            "what": random.choice(["gradients", "state", "weights"]),
            "part": maybe(random, 0.7, random.randrange(6)),
        }

    def run(self, session, player):
        module = player.net.part(self.part)
        if self.what == "gradients":
            for parameter in player.with_gradients(module):
                parameter.grad.sub_(parameter.grad, alpha=0.5)
        for name, parameter in player.net.named_parameters():
            if self.what == "weights" and any(parameter is each for each in module.parameters()):
                parameter.data.mul_(0.5)
                player.origin[name] = player.origin[name] * 0.5
        for optimizer in player.optimizers if self.what == "state" else ():
            for parameter in module.parameters():
                state = optimizer.state.get(parameter, {})
                for key in (key for key in ("momentum_buffer", "exp_avg") if state.get(key) is not None):
                    state[key].mul_(0.5)


class ReadAlone(Operation):
    """One rank reads the weights at master precision, while the others go on."""

    rank: int = 0
    part: int = 0

    @classmethod
    def draw(cls, random, size):
        return {"rank": random.randrange(size), "part": random.randrange(6)}

    def run(self, session, player):
        rank = self.rank % session.size
        if player.data_size == session.size and rank in player.ranks:
            parameters = player.net.part(self.part).named_parameters()
            session.note(player, "weights", {name: each.data * 1 for name, each in parameters}, rank)


class AllReduce(Operation):
    """A collective of the user's own. It needs `naught.uneven` only after unequal numbers of passes."""

    weight = 2

    def run(self, session, player):
        if session.uneven:
            player.serve()
            session.uneven = False
        values = [torch.tensor(rank + 1.0, device=session.device) for rank in session.ranks]
        session.note(player, "all-reduce", player.all_reduce(values))


class Freeze(Operation):
    part: int = 0
    frozen: bool = True

    @classmethod
    def draw(cls, random, size):
        return {"part": random.randrange(6), "frozen": random.random() < 0.5}

    def run(self, session, player):
        player.net.part(self.part).requires_grad_(not self.frozen)


class Overflow(Operation):
    """One rank's gradient is not finite, so all skip the step."""

    rank: int = 0
    weight = 0.5

    @classmethod
    def draw(cls, random, size):
        return {"rank": random.randrange(size)}

    def run(self, session, player):
        for rank in player.ranks:
            factor = math.inf if rank == self.rank % player.data_size else 1
            batches = Batches().of(session, rank)
            player.forward_backward(lambda batch, factor=factor: loss_of(player, batch) * factor, batches)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*not finite")
            Step().run(session, player)
        ZeroGrad().run(session, player)


class Save(Operation):
    background: bool = False
    weight = 0.5

    @classmethod
    def draw(cls, random, size):
        return {"background": random.random() < 0.4}

    def run(self, session, player):
        player.save(self.background)
        session.uneven = False


class Load(Operation):
    """Go back to the last checkpoint, or to one of this moment. With `layout`, into a newly sharded model."""

    layout: Layout | None = None

    @classmethod
    def draw(cls, random, size):
        return {"layout": maybe(random, 0.7, Layout.draw(random, size))}

    def run(self, session, player):
        if player.saved is None:
            player.save(False)
        player.load(self.layout)
        session.uneven = False


class Loop(Operation):
    """A training step several times over, so that naught learns its order, and then steps that differ."""

    body: tuple = ()
    times: int = 1
    surprise: tuple = ()  # each a `Surprise`, which gets one more step, and then a steady one
    weight = 0  # drawn by `draw_program` alone

    @classmethod
    def draw(cls, random, size):
        model, body = random.randrange(2), []
        for each in [model] if random.random() < 0.7 else [model, model + 1]:
            work = [draw(random, size, random.choice([Train] * 5 + _OTHER_PASSES), model=each)]
            work += [draw(random, size, kind, model=each) for kind in (AllReduce, Clip) if random.random() < 0.3]
            zero = draw(random, size, ZeroGrad, model=each) if random.random() < 0.3 else ZeroGrad(each)
            body += [zero, *work, Step(each)] if random.random() < 0.3 else [*work, Step(each), zero]
        if random.random() < 0.25:
            body.insert(random.randint(0, len(body)), draw(random, size))
        surprise = draw(random, size, maybe(random, 0.4, Train), model=model)
        change = Surprise(surprise, random.randrange(len(body)), random.random() < 0.5)
        return {"body": tuple(body), "times": random.randint(3, 5), "surprise": (change,) * (random.random() < 0.7)}

    def run(self, session, player):
        for _ in range(self.times):
            session.run(self.body)
        for surprise in self.surprise:
            session.run(surprise.within(self.body))
            session.run(self.body)


class Surprise(Spec):
    """A change to one step of a steady loop."""

    operation: Operation | None = None
    index: int = 0
    replaces: bool = False

    def within(self, body):
        return [*body[: self.index], *filter(None, [self.operation]), *body[self.index + self.replaces :]]


_OTHER_PASSES = [ForwardBackward, ForwardsThenBackwards, Chain]


def draw_program(random, size):
    program = []
    for _ in range(random.randint(1, 3)):
        if random.random() < 0.7:
            program.append(draw(random, size, Loop))
        program += [draw(random, size) for _ in range(random.randint(0, 6))]
    return tuple(program)
