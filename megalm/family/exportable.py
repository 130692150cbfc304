"""Tells from a run's config, before it trains, whether its export will succeed."""

from collections.abc import Mapping
from dataclasses import dataclass

from megalm.checkpoint.manifest import checkpoint_folders
from megalm.config import RunConfig
from megalm.errors import UserError
from megalm.family.spec import get_spec


@dataclass(frozen=True)
class ExpectedExport:
    """The `transformers` class that a run will export as, and any reason for a refusal.

    It is judged from the config before the run trains, so the export may find other obstacles.
    """

    architecture: str | None  # the class of `transformers`, or None if none expresses the model
    obstacle: str | None  # why the export will be refused, or None if it will not


def expected_export(config: RunConfig, special: Mapping[str, int] | None = None) -> ExpectedExport:
    """Return the export of the run's last phase. `special` is the tokenizer's, if that is known."""
    model = config.phase_configs()[-1].model
    try:
        hf_class = get_spec(model).choose_hf_class(config.longest_sequence, special)
    except UserError as error:
        return ExpectedExport(architecture=None, obstacle=str(error))
    obstacle = " ".join(hf_class.misreadings(model)) or None
    return ExpectedExport(hf_class.architecture(model), obstacle)


def export_misreadings(config: RunConfig) -> list[str]:
    """Return the reasons why `transformers` would compute another model from the run's export.

    Raise `UserError` if no class of `transformers` expresses the model in one of its phases.
    """
    reasons = []
    for phase in config.phase_configs():
        hf_class = get_spec(phase.model).choose_hf_class(config.longest_sequence)
        reasons += hf_class.misreadings(phase.model)
    return list(dict.fromkeys(reasons))


def check_exportable(config: RunConfig) -> None:
    """Raise `UserError` if a new run has `export.at_end`, and its export would be refused."""
    if not config.export.at_end:
        return
    reasons = export_misreadings(config)
    # A run that has checkpoints is judged later, once its checkpoint has been read.
    if reasons and not checkpoint_folders(config.run_dir):
        raise export_refusal(" ".join(reasons))


def export_refusal(obstacle: str) -> UserError:
    """Return the error for a run that could not export itself. `obstacle` says why."""
    return UserError(f"export.at_end: {obstacle} To train regardless, set export.at_end=false.")
