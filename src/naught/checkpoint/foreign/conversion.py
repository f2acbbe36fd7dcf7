"""`naught import`: writes another system's checkpoint in naught's format, in one process and a chunk at a time."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import naught
from naught.checkpoint.foreign import folders
from naught.checkpoint.foreign.reader import ForeignReader
from naught.checkpoint.format import boxes, files, folder
from naught.errors import CheckpointError


def import_checkpoint(
    source: folder.Folder, where: folder.Folder, progress: Callable[[int, int], object] | None = None
) -> list[str]:
    """Verify a checkpoint of DeepSpeed or torch.distributed.checkpoint, and write it as naught's. Return any warnings.

    It needs one process, little memory and none of the model's code. `progress(done, total)` counts bytes.
    """
    origin, path = folder.path_of(source), folder.path_of(where)
    if not folders.is_foreign(origin):
        inner = sorted(each for each in origin.glob("*/") if each.is_dir() and folders.is_foreign(each))
        advice = (
            f"Did you mean {inner[-1]}?"
            if inner
            else "Give the folder that has latest, *_model_states.pt or .metadata."
        )
        raise CheckpointError(f"{origin} holds no checkpoint of DeepSpeed or torch.distributed.checkpoint. {advice}")
    checkpoint = ForeignReader(origin)
    # The widest dtype first, so that every tensor is aligned.
    tensors = dict(sorted(checkpoint.tensors.items(), key=lambda item: -item[1].dtype.itemsize))
    advance = checkpoint.meter(progress, tensors)

    def chunks() -> Iterator[memoryview]:
        for key, tensor in tensors.items():
            for slab in boxes.slabs(boxes.full(tensor.shape), tensor.shape, files.CHUNK):
                yield (data := files.bytes_of(checkpoint.tensor(key, slab)))
                advance(len(data))

    checkpoint.verify(advance=advance)
    records: dict[str, Any] = {
        key: {
            "dtype": files.DTYPE_NAMES[tensor.dtype],
            "shape": tensor.shape,
            "pieces": [[0, key, boxes.full(tensor.shape)]] if tensor.numel else [],
        }
        for key, tensor in tensors.items()
    }
    with folder.new_data_folder(path) as data:
        with contextlib.closing(files.CheckedFile(path / data / "rank-00000.safetensors")) as file:
            file.append([files.header_of({key: (each.dtype, each.shape) for key, each in tensors.items()})[0]])
            file.append(chunks())
            written = {"data": data, "files": [file.finish()], "tensors": records}
        written["writer"] = checkpoint.contents["writer"] | {"naught": naught.__version__}
        folder.commit(path, checkpoint.contents | written)
    reason = checkpoint.contents["imported"]["unreadable"]
    return [f"The optimizer was left out: {reason}."] if reason else []
