"""Gives tensor ranks the same random numbers for whole activations, and their own for pieces."""

from __future__ import annotations

import torch


class Randomness:
    """Works on torch's default generator alone, so whatever saves and restores that (a recomputation) stays right."""

    def __init__(self, device: torch.device, rank: int) -> None:
        self._rank, self._cuda = rank, device.type == "cuda"
        self._generators = [torch.default_generator]
        if self._cuda:
            self._generators.append(torch.cuda.default_generators[device.index])
        self._generator = self._generators[-1]
        self._seed: int | None = None
        self._common = self._unused = torch.empty(0)

    def state(self) -> bytes:
        self.rejoin()
        return b"".join(generator.get_state().numpy().tobytes() for generator in self._generators)

    def adopt(self, state: bytes) -> None:
        states = torch.frombuffer(bytearray(state), dtype=torch.uint8)
        sizes = [len(generator.get_state()) for generator in self._generators]
        for generator, each in zip(self._generators, states.split(sizes), strict=True):
            generator.set_state(each.clone())

    @property
    def _apart(self) -> bool:
        # The seed is a part of the state, so this holds also after someone else has put an older state back.
        return self._generator.initial_seed() == self._seed

    @torch.compiler.disable
    def part(self) -> None:
        """Draw from a stream of this rank's own, which follows from the common one."""
        if not self._apart:
            self._common = self._generator.get_state()
            self._seed = hash((self._advance(), self._rank)) % 2**63
            self._unused = self._generator.manual_seed(self._seed).get_state()

    @torch.compiler.disable
    def rejoin(self) -> None:
        """Go back to the common stream. It moves on only if the rank's own was used, so as not to repeat that."""
        if self._apart:
            used = not torch.equal(self._generator.get_state(), self._unused)
            self._generator.set_state(self._common)
            if used:
                self._advance()

    def _advance(self) -> int:
        """Step the generator and return a number that depends on where it was. No GPU is waited for."""
        generator = self._generator
        if not self._cuda:
            return int(torch.randint(2**62, (), generator=generator, device="cpu"))
        generator.set_offset(generator.get_offset() + 4)
        return hash((generator.initial_seed(), generator.get_offset()))
