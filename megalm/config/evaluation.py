"""The section that says when a run is evaluated, and on what."""

from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt

from megalm.config.section import Section


class EvalConfig(Section):
    """The `eval` section: when the run scores its held-out data, and how much of it."""

    every: PositiveInt = 500
    """Steps between evaluations. The last step is always evaluated, on the test data too."""
    batches: PositiveInt | None = 20
    """The most global batches that an evaluation scores; `null` scores all of the data."""
    at_start: bool | None = None
    """Also scores the starting weights, as step 0, for a table of each source
    [before and after](evaluating.md#before-and-after). Default: true under `train.init_from`."""
    abort_above: PositiveFloat | None = None
    """A validation loss above this, in nats, saves the run and ends it with an error."""
    abort_after_hours: NonNegativeFloat = 0.0
    """Hours of training before `eval.abort_above` applies."""
