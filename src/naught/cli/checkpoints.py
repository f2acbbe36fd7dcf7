"""`naught import`, `naught export` and `naught inspect`: what can be done with a checkpoint in one process."""

from __future__ import annotations

import shutil
from pathlib import Path
from typing import Any

from naught.config import CHOICES
from naught.console.progress import Progress, counted
from naught.errors import ConfigError
from naught.sizes import in_bytes

_CHECKPOINT_HELP = (
    "a folder that naught.save, DeepSpeed or torch.distributed.checkpoint wrote, or the output of naught train for "
    "its last checkpoint"
)


def add_to(commands: Any) -> None:
    about = "write a checkpoint of DeepSpeed or torch.distributed.checkpoint in naught's format, with its optimizer"
    parser = commands.add_parser("import", help=about, description=f"Verify the checksums, and {about}.")
    parser.set_defaults(run=import_)
    parser.add_argument("source", metavar="SOURCE", help="a folder that has latest, *_model_states.pt or .metadata")
    parser.add_argument("folder", metavar="FOLDER", help="where naught's checkpoint goes")
    parser.add_argument("--overwrite", action="store_true", help="replace a checkpoint that FOLDER holds")

    about = "write the weights in a checkpoint as safetensors that from_pretrained or load_state_dict reads"
    parser = commands.add_parser("export", help=about, description=f"Verify the checksums, and {about}.")
    parser.set_defaults(run=export)
    parser.add_argument("checkpoint", metavar="CHECKPOINT", help=_CHECKPOINT_HELP)
    parser.add_argument("folder", metavar="FOLDER", help="where the files go")
    precisions = [choice for choice in CHOICES["precision"] if choice]
    parser.add_argument("--precision", choices=precisions, help="default: the dtypes that the model came in")
    parser.add_argument("--overwrite", action="store_true", help="replace weights that FOLDER holds")

    about = "show a checkpoint's step, layout, tensors and sizes, and verify its checksums"
    parser = commands.add_parser("inspect", help=about, description=f"{about.capitalize()}.")
    parser.set_defaults(run=inspect)
    parser.add_argument("checkpoint", metavar="CHECKPOINT", help=_CHECKPOINT_HELP)
    parser.add_argument("--no-verify", action="store_true", help="skip the checksums, which read every byte")


def _found(path: str) -> Path:
    from naught.train.output import Output

    if not path:
        raise ConfigError("CHECKPOINT is empty. Give the path of a folder.")
    run = Output(path)
    return run.checkpoint(steps[-1]) if (steps := run.saved_steps()) else run.folder


def import_(given: dict[str, Any]) -> int:
    from naught import checkpoint
    from naught.checkpoint.format import manifest

    if not given["source"] or not given["folder"]:
        raise ConfigError("SOURCE or FOLDER is empty. Give the paths of two folders.")
    source, folder, progress = Path(given["source"]).expanduser(), Path(given["folder"]).expanduser(), Progress()
    if not given["overwrite"] and (folder / manifest.NAME).exists():
        raise ConfigError(
            f"{folder} holds a checkpoint already. Choose another folder, or replace it with --overwrite."
        )
    with progress.task(f"Importing {source}") as meter:
        notes = checkpoint.import_checkpoint(source, folder, meter.update)
    summary = checkpoint.inspect(folder, verify=False)
    parts = f"{counted(len(summary.tensors), 'tensor')} and {counted(len(summary.optimizers), 'optimizer')}"
    step = "" if summary.step is None else f" at step {summary.step}"
    progress.say("\n".join([f"Imported {source} to {folder}: {parts}{step}, {in_bytes(summary.nbytes)}", *notes]))
    return 0


def export(given: dict[str, Any]) -> int:
    from naught.checkpoint import export_checkpoint
    from naught.train.output import COMPANIONS

    checkpoint, folder, progress = _found(given["checkpoint"]), Path(given["folder"]).expanduser(), Progress()
    if not given["overwrite"] and any(folder.glob("*.safetensors")):
        raise ConfigError(f"{folder} holds weights already. Choose another folder, or replace them with --overwrite.")
    with progress.task(f"Exporting {checkpoint}") as meter:
        files = export_checkpoint(checkpoint, given["folder"], given["precision"], meter.update)
    files += [Path(shutil.copy(file, folder)) for file in sorted((checkpoint / COMPANIONS).glob("*")) if file.is_file()]
    total = sum(file.stat().st_size for file in files)
    progress.say(f"Exported {checkpoint} to {folder}: {in_bytes(total)} in {counted(len(files), 'file')}")
    return 0


def inspect(given: dict[str, Any]) -> int:
    from naught import checkpoint

    folder, progress = _found(given["checkpoint"]), Progress()
    with progress.task(f"Verifying {folder}") as meter:
        summary = checkpoint.inspect(folder, not given["no_verify"], meter.update)
    progress.say(str(summary))
    return 0
