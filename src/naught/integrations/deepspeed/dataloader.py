"""Data loaders that give each rank the samples that DeepSpeed's would."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

from naught import api
from naught.errors import ConfigError, UsageError


def check_dataset(dataset: Any) -> None:
    if isinstance(dataset, IterableDataset) or not all(hasattr(dataset, name) for name in ("__getitem__", "__len__")):
        raise ConfigError(
            f"The training data must have a length and take an index, which a {type(dataset).__name__} does not. "
            "Build the loader yourself, and give each rank its own share."
        )


def loader_for(model: nn.Module, dataset: Any, sampler: Any, shuffle: bool, **options: Any) -> DataLoader[Any]:
    """As in DeepSpeed, every epoch has the same order unless the script calls `loader.data_sampler.set_epoch`."""
    check_dataset(dataset)
    if sampler is None:
        sampler = DistributedSampler(dataset, api.data_size(model), api.data_rank(model), shuffle)
    loader = DataLoader(dataset, sampler=sampler, **options)
    vars(loader)["data_sampler"] = sampler
    return loader


class RepeatingLoader:
    """An iterator that starts `loader` again whenever it ends."""

    def __init__(self, loader: Iterable[Any]) -> None:
        self.loader = loader
        self._batches = self._forever()

    def _forever(self) -> Iterator[Any]:
        while True:
            empty = True
            for batch in self.loader:
                empty = False
                yield batch
            if empty:
                raise UsageError("RepeatingLoader's loader has no batches. Give it one that can be read again.")

    def __iter__(self) -> RepeatingLoader:
        return self

    def __next__(self) -> Any:
        return next(self._batches)
