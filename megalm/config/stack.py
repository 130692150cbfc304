"""The `model` section of a family that is embeddings, one stack of layers and a head."""

from typing import Annotated, Literal

from pydantic import PositiveFloat, PositiveInt

from megalm.config.layer import rounded_up
from megalm.config.model import ModelConfig
from megalm.config.section import RECIPE, RESULT, BelowOne, Section

_VOCAB_MULTIPLE = 64  # rows on each tensor rank


class StackConfig(ModelConfig):
    max_positions: PositiveInt | None = None
    """The longest sequence that the model takes, in tokens. By default it is no shorter than that
    of `train.init_from`. Default: `data.seq_length`."""
    tie_embeddings: bool = True
    """Whether the output layer shares its weights with the word embeddings."""
    embedding_dropout: Annotated[BelowOne | None, RESULT] = None
    """The probability of dropout on the embeddings alone. Default: `model.dropout`."""
    init: Annotated[Literal["normal", "fan_in", "uniform_before_activation"], RECIPE] = "normal"
    """How matrices are initialized. `normal` draws them with `model.init_std`, and `fan_in` with
    1/sqrt(inputs), cut at 3 deviations. `uniform_before_activation` is `normal`, but a matrix and
    bias that feed an activation are uniform within 1/sqrt(hidden size)."""
    init_std: Annotated[PositiveFloat, RECIPE] = 0.02
    """The standard deviation of the initial weights. Biases start at 0, and norm gains at 1."""
    scale_residual_init: Annotated[bool, RECIPE] = True
    """Divides that deviation by sqrt(2 x layers) in the two matrices that end a residual branch."""

    def derived_defaults(self, seq_length: int, start: Section | None) -> dict[str, object]:
        learnt = start.max_positions if isinstance(start, StackConfig) else None
        positions = self.max_positions or max(seq_length, learnt or 0)
        return super().derived_defaults(seq_length, start) | {"max_positions": positions}

    def stored_vocabulary(self, tensor: int) -> int:
        return rounded_up(self.vocabulary, _VOCAB_MULTIPLE * tensor)

    def max_seq_length(self) -> int | None:
        return self.max_positions
