"""An export: writing it, checking it, and only then moving it into place."""

import json
import logging
from contextlib import chdir, suppress
from dataclasses import dataclass, replace
from pathlib import Path

from megalm.checkpoint import checksums
from megalm.checkpoint.folder import Checkpoint
from megalm.checkpoint.weights import Weights
from megalm.config import GptConfig
from megalm.data.tokenized import Sources, starting_with
from megalm.errors import UserError
from megalm.export import hf
from megalm.export.card import card
from megalm.export.placing import check_place, staged
from megalm.history import EXPORT_STAMP
from megalm.models.blt import meta
from megalm.models.blt.patching.online import OnlinePatcher

log = logging.getLogger(__name__)

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Options:
    format: str
    check: bool
    overwrite: bool
    shard_bytes: float


def export(weights: Weights, cutter: OnlinePatcher | None, to: Path, options: Options) -> None:
    is_hf = options.format == "transformers"
    check_place(to, weights.folder, options.overwrite)
    if is_hf:
        weights = _with_known_start(weights)
        bundle = hf.bundle_of(weights, cutter, options.shard_bytes)
    else:
        bundle = meta.bundle_of(weights, cutter)
    their_class = bundle.settings["architectures"][0] if is_hf else None
    stamp: dict[str, object] = {"format_version": FORMAT_VERSION, "folders": [*bundle.subfolders]}
    if isinstance(weights, Checkpoint):
        stamp |= {"run_id": weights.run_id, "step": weights.progress.step}
        stamp["checkpoint"] = checksums.digest(weights.folder)
    with staged(to) as folder:
        bundle.write(folder)
        if is_hf:
            hf.save_tokenizer(weights, folder)
        text = card(weights, to.resolve().name, their_class, bundle.differences)
        (folder / "README.md").write_text(text, encoding="utf-8")
        (folder / EXPORT_STAMP).write_text(json.dumps(stamp))
        if options.check:
            from megalm.export.verifying import verify  # transformers is slow to import

            difference = verify(weights, cutter, folder, is_hf)
            reader = "transformers" if is_hf else "megalm's reader of this format"
            log.info("Checked in %s: the logits differ by at most %.1e", reader, difference)
    log.info("Exported %s to %s as %s", weights.folder, to, their_class or "Meta's files")
    for line in bundle.differences:
        log.info("Known difference: %s", line)


def _with_known_start(weights: Weights) -> Weights:
    """Where a run does not record what its documents began with, its data may still show it."""
    config = weights.config
    is_open = isinstance(config.model, GptConfig) and config.model.rows.start is None
    if not (is_open and isinstance(weights, Checkpoint)):
        return weights
    tokenizer = weights.tokenizer()
    with suppress(OSError, UserError), chdir(weights.started_in):
        if kind := Sources(config).stored_start(tokenizer):
            return replace(weights, config=starting_with(config, kind))
    return weights
