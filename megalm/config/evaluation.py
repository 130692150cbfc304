"""The section that says when a run is evaluated, and on what."""

from typing import Annotated, Any

from pydantic import BeforeValidator, NonNegativeFloat, PositiveFloat, PositiveInt

from megalm.config.section import Section


def _parse_task_names(value: Any) -> Any:
    """Take names that are separated by commas, as lm-eval does, and null for none."""
    if isinstance(value, str):
        return list(dict.fromkeys(value.replace(",", " ").split()))
    return () if value is None else value


class EvalConfig(Section):
    """The `eval` section: when the run scores its held-out data and its tasks."""

    every: PositiveInt = 500
    """Steps between evaluations. The run's last step has one too, which adds any test data."""
    batches: PositiveInt | None = 20
    """The most global batches that are scored of the validation data, and of the test data; `null`
    for no limit."""
    at_start: bool | None = None
    """Also scores the weights that the run starts from, for a table of each source [before and
    after](evaluating.md#before-and-after). Default: true under `train.init_from`."""
    tasks: Annotated[tuple[str, ...], BeforeValidator(_parse_task_names)] = ()
    """[lm-eval tasks](evaluating.md#task-scores) that each evaluation scores; needs
    `megalm[tasks]`."""
    task_path: str | None = None
    """A folder with the YAML files of lm-eval tasks of your own, for `eval.tasks` to name."""
    abort_above: PositiveFloat | None = None
    """A validation loss above this, in nats, saves an unfinished run and ends it with an error."""
    abort_after_hours: NonNegativeFloat = 0.0
    """Hours of training before `eval.abort_above` applies."""
