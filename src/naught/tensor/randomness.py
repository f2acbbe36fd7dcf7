"""Gives tensor ranks the same random numbers for replicated activations, and different ones for sharded ones."""

from __future__ import annotations

import torch


class Randomness:
    """Switches the state of torch's default generator, so code that saves and restores it (recomputation) works."""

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
    def _on_own_stream(self) -> bool:
        # The seed is a part of the state, so this holds also after someone else has put an older state back.
        return self._generator.initial_seed() == self._seed

    @torch.compiler.disable
    def part(self) -> None:
        """Switch to this rank's own random stream, which is seeded from the common one."""
        if not self._on_own_stream:
            self._common = self._generator.get_state()
            self._seed = hash((self._advance(), self._rank)) % 2**63
            self._unused = self._generator.manual_seed(self._seed).get_state()

    @torch.compiler.disable
    def rejoin(self) -> None:
        """Switch back to the common stream. It advances only if the rank's own was used, so that no seed repeats."""
        if self._on_own_stream:
            used = not torch.equal(self._generator.get_state(), self._unused)
            self._generator.set_state(self._common)
            if used:
                self._advance()

    def _advance(self) -> int:
        """Advance the generator, and return a number that depends on its state. The host does not wait for the GPU."""
        generator = self._generator
        if not self._cuda:
            return int(torch.randint(2**62, (), generator=generator, device="cpu"))
        generator.set_offset(generator.get_offset() + 4)
        return hash((generator.initial_seed(), generator.get_offset()))
