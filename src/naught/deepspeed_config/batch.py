"""DeepSpeed's three batch sizes, of which any two give the third."""

from __future__ import annotations

from dataclasses import dataclass

from naught.errors import ConfigError

KEYS = ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps")


@dataclass(frozen=True)
class Batch:
    """The sizes that are known, in samples; None for the others."""

    size: int | None = None
    micro_batch: int | None = None
    accumulation: int | None = None

    def over(self, ranks: int) -> tuple[int, int, int]:
        """Return the size, the micro-batch and the accumulation on this many data-parallel ranks."""
        size, micro_batch, accumulation = self.size, self.micro_batch, self.accumulation
        if size is None:
            if micro_batch is None:
                raise ConfigError(f"The DeepSpeed config has no batch size. Set {KEYS[0]} or {KEYS[1]} to a number.")
            size = micro_batch * (accumulation or 1) * ranks
        micro_batch = micro_batch or size // ranks // (accumulation or 1)
        accumulation = accumulation or size // ranks // max(micro_batch, 1)
        if size != micro_batch * accumulation * ranks:
            given = zip(KEYS[1:], (self.micro_batch, self.accumulation), strict=True)
            factors = [f"{key} {value}" for key, value in given if value is not None]
            relation = "equal to" if len(factors) == 2 else "a multiple of"
            product = " x ".join([*factors, f"{ranks} data-parallel rank{'s' * (ranks > 1)}"])
            raise ConfigError(
                f"The DeepSpeed config's {KEYS[0]}, {size}, is not {relation} {product}. "
                "Change or remove one of the sizes, or start another number of ranks."
            )
        return size, micro_batch, accumulation
