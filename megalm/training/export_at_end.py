"""`export.at_end`: the check before the first step, and the export after the last.

The export runs in a process of its own, which sees no GPU and no other rank.
"""

import logging
import os
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from megalm.checkpoint import checksums
from megalm.checkpoint.manifest import checkpoint_folders
from megalm.config import RunConfig
from megalm.data.tokenizers.sentence_piece import SentencePieceTokenizer
from megalm.data.tokenizers.verify import first_difference, fixed_texts, source_texts, tied_pieces
from megalm.errors import TrainingError, UserError
from megalm.family import exportable
from megalm.family.spec import get_spec
from megalm.run_files import EXPORT, read_export_stamp
from megalm.training.prepare import Job

log = logging.getLogger(__name__)


def check_export(job: Job) -> None:
    """Raise `UserError` before the first step if `export.at_end` would fail after the last.

    A resumed run that already had `export.at_end` gets only a warning. A new run without that key
    is also warned, if an export could not convert its SentencePiece tokenizer.
    """
    checkpoint = job.checkpoint_of_this_run
    obstacle = None
    if job.config.export.at_end:
        obstacle = _export_obstacle(job)
        had_setting = checkpoint is not None and checkpoint.config.export.at_end
        if obstacle and not had_setting:
            raise exportable.export_refusal(obstacle)
    elif checkpoint is None and isinstance(job.tokenizer, SentencePieceTokenizer):
        obstacle = _tokenizer_obstacle(job)
    if obstacle:
        log.warning("An export of this run will be refused. %s", obstacle)


def export_last_step(config: RunConfig) -> None:
    """Export the run's last checkpoint to `export/` in the run folder, unless it is already there.

    An export of another checkpoint is replaced, as the run has since gone on or been rewound. Raise
    `TrainingError` if the export fails.
    """
    last_checkpoint = checkpoint_folders(config.run_dir)[-1]
    destination = config.run_dir / EXPORT
    stamp = read_export_stamp(destination)
    if stamp.get("checkpoint") == checksums.folder_digest(last_checkpoint):
        return
    command = [sys.executable, "-m", "megalm", "export", str(last_checkpoint.absolute())]
    command.append(f"--to={destination}")
    if stamp:
        command.append("--overwrite")
    single_rank_environment = os.environ | {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1"}
    if subprocess.run(command, env=single_rank_environment).returncode:
        raise TrainingError(
            "The run is finished and saved, but its export failed. "
            f"Try `megalm export` on {last_checkpoint}."
        )


def _export_obstacle(job: Job) -> str | None:
    """Return why an export of the finished run would be refused, or None if it would not."""
    destination = job.config.run_dir / EXPORT
    has_other_files = any(destination.glob("[!.]*")) and not read_export_stamp(destination)
    if destination.is_file() or has_other_files:
        return f"{destination} is in the way, and no export made it. Move it away."
    misreadings = exportable.export_misreadings(job.config)
    if misreadings:
        return " ".join(misreadings)
    data_obstacle = job.family.export_obstacle()
    if data_obstacle:
        return data_obstacle
    return _tokenizer_obstacle(job)


def _tokenizer_obstacle(job: Job) -> str | None:
    """Return how the exported tokenizer would fail the export's check, or None if it would pass."""
    from transformers import PreTrainedTokenizerFast  # slow to import

    tokenizer = job.tokenizer
    framing = get_spec(job.config.model).framing(tokenizer)
    try:
        texts = fixed_texts(tokenizer) + source_texts(
            job.datasets.source_names, job.config, tokenizer
        )
        with TemporaryDirectory() as scratch:
            framing.save(Path(scratch))
            exported = PreTrainedTokenizerFast.from_pretrained(scratch)
    except UserError as error:
        return str(error)
    difference = first_difference(exported, framing.trained_ids(texts))
    if difference is None:
        return None
    obstacle = f"An export would not tokenize as {tokenizer.name} does: {difference}."
    tied = tied_pieces(tokenizer)
    if tied:
        obstacle += (
            f" {len(tied):,} of its pieces share their scores, which a tokenizer.json cannot "
            "express. Give each piece a score of its own, falling with its id."
        )
    return obstacle
