"""The export at the end of a run, in a process of its own that sees no GPU and no other rank."""

import json
import logging
import os
import subprocess
import sys
from contextlib import suppress

from megalm.checkpoint.folder import saved_folders, step_of
from megalm.config import RunConfig
from megalm.errors import TrainingError
from megalm.history import EXPORT, EXPORT_STAMP

log = logging.getLogger(__name__)


def export_last_step(config: RunConfig) -> None:
    """Unless that is done. A run that was lengthened replaces its earlier export."""
    last, to = saved_folders(config.run_dir)[-1], config.run_dir / EXPORT
    with suppress(OSError, ValueError):
        if json.loads((to / EXPORT_STAMP).read_bytes()).get("step") == step_of(last):
            return
    command = [sys.executable, "-m", "megalm", "export", str(last.absolute()), f"--to={to}"]
    command += ["--overwrite"] * (to / EXPORT_STAMP).exists()
    alone = os.environ | {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1"}
    if subprocess.run(command, env=alone).returncode:
        raise TrainingError(
            f"The run is finished and saved, but its export failed. Try `megalm export` on {last}."
        )
