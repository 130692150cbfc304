"""Writing an export beside its place, checking it, and only then moving it in."""

import json
import logging
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from megalm.checkpoint.folder import Checkpoint
from megalm.checkpoint.weights import Weights
from megalm.data.patches.patcher import MODEL_FOLDER
from megalm.data.portable import save_portable
from megalm.errors import UserError
from megalm.history import EXPORT_STAMP
from megalm.inference.cutter import Cutter
from megalm.publishing import hf, meta
from megalm.publishing.card import card

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
# An earlier model's files, which would be read in place of the new one's or beside them.
_STALE = (
    "model*.safetensors*",
    "pytorch_model*.bin*",
    "*tokenizer*.json",
    "special_tokens_map.json",
    "generation_config.json",
    MODEL_FOLDER,
)


@dataclass(frozen=True)
class Options:
    format: str = "transformers"
    check: bool = True
    overwrite: bool = False
    shard_bytes: float = 5e9


def export(weights: Weights, cutter: Cutter | None, to: Path, options: Options) -> None:
    shape, is_hf = weights.config.model, options.format == "transformers"
    _check_place(to, weights.folder, options.overwrite)
    if is_hf:
        bundle = hf.bundle_of(weights, cutter, options.shard_bytes)
    else:
        bundle = meta.bundle_of(weights, cutter)
    their_class = bundle.settings["architectures"][0] if is_hf else None
    stamp: dict[str, object] = {"format_version": FORMAT_VERSION}
    if isinstance(weights, Checkpoint):
        stamp |= {"run_id": weights.run_id, "step": weights.progress.step}
    with _staged(to) as folder:
        bundle.write(folder)
        if is_hf:
            save_portable(weights.tokenizer(), shape, folder)
        text = card(weights, to.resolve().name, their_class, bundle.differences)
        (folder / "README.md").write_text(text, encoding="utf-8")
        (folder / EXPORT_STAMP).write_text(json.dumps(stamp))
        if options.check:
            from megalm.publishing.verifying import verify  # transformers is slow to import

            difference = verify(weights, cutter, folder, is_hf)
            reader = "transformers" if is_hf else "megalm's reader of this format"
            log.info("Checked in %s: the logits differ by at most %.1e", reader, difference)
    log.info("Exported %s to %s as %s", weights.folder, to, their_class or "Meta's files")
    for line in bundle.differences:
        log.info("Known difference: %s", line)


def _check_place(to: Path, source: Path, overwrite: bool) -> None:
    if to.exists() and not to.is_dir():
        raise UserError(f"--to: {to} is a file. Name a folder.")
    if source.resolve().is_relative_to(to.resolve()) or to.resolve().is_relative_to(
        source.resolve()
    ):
        raise UserError(f"--to: {to} holds the model that is being exported, or lies inside it.")
    if not overwrite and any(to.glob("[!.]*")):
        raise UserError(
            f"--to: {to} is not empty. Name another folder, or add --overwrite to replace the "
            "model, tokenizer and card in it."
        )


@contextmanager
def _staged(to: Path) -> Iterator[Path]:
    """Inside `to`, which may be a mount or a clone of a hub repository."""
    is_new = not to.exists()
    try:
        to.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(prefix=".partial-", dir=to) as scratch:
            yield (folder := Path(scratch))
            for stale in [to / EXPORT_STAMP, *(p for pattern in _STALE for p in to.glob(pattern))]:
                shutil.rmtree(stale) if stale.is_dir() else stale.unlink(missing_ok=True)
            for file in sorted(folder.iterdir(), key=lambda file: file.name == EXPORT_STAMP):
                file.replace(to / file.name)
    except OSError as error:
        raise UserError(f"--to: cannot write to {to}: {error.strerror or error}.") from None
    finally:
        if is_new:
            with suppress(OSError):
                to.rmdir()  # only if nothing came of it
