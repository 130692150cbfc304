"""The settings of rotary position embeddings (RoPE)."""

import math
from typing import Any, Literal, NamedTuple, Self

from pydantic import Field, PositiveFloat, PositiveInt, model_validator

from megalm.config.section import Section

# The keys that only one type of scaling has.
_ROPE_TYPE_BY_KEY = {
    "low_freq_factor": "llama3",
    "high_freq_factor": "llama3",
    "beta_fast": "yarn",
    "beta_slow": "yarn",
    "attention_factor": "yarn",
    "truncate": "yarn",
}


class RopeScaling(Section):
    """The `model.rope_scaling` section. Its keys have the names that `transformers` gives them."""

    rope_type: Literal["linear", "llama3", "yarn"]
    """How RoPE is stretched over a longer context: `linear`, `llama3` or `yarn`. Default: none."""
    factor: float = Field(ge=1)
    """By how much the slowest rotations are slowed. Default: required with a type."""
    original_max_position_embeddings: PositiveInt | None = None
    """For `llama3` and `yarn`: the context before the stretch, in positions."""
    low_freq_factor: PositiveFloat = 1.0
    """For `llama3`: channels with fewer turns than this in the original context get the factor."""
    high_freq_factor: PositiveFloat = 4.0
    """For `llama3`: channels with more turns than this in the original context stay as they are."""
    beta_slow: PositiveFloat = 1.0
    """For `yarn`: channels with fewer turns than this in the original context get the factor."""
    beta_fast: PositiveFloat = 32.0
    """For `yarn`: channels with more turns than this in the original context stay as they are."""
    attention_factor: PositiveFloat | None = None
    """For `yarn`: a factor on queries and keys. Default: 1 + ln(factor) / 10."""
    truncate: bool = True
    """For `yarn`: whether the ramp between slow and fast begins and ends on whole channels."""

    @model_validator(mode="before")
    @classmethod
    def _accept_type_as_rope_type(cls, values: Any) -> Any:
        """Rename `type`, which older releases of `transformers` write, to `rope_type`."""
        if not isinstance(values, dict) or "type" not in values:
            return values
        values = dict(values)
        older_value = str(values.pop("type")).lower()
        values.setdefault("rope_type", older_value)
        if str(values["rope_type"]).lower() != older_value:
            raise ValueError("type and rope_type are two names of one key; give only rope_type")
        return values

    @model_validator(mode="after")
    def _check_keys_suit_rope_type(self) -> Self:
        for key, rope_type in _ROPE_TYPE_BY_KEY.items():
            is_changed = getattr(self, key) != type(self).model_fields[key].default
            if is_changed and rope_type != self.rope_type:
                raise ValueError(f"{key} belongs to {rope_type}, and rope_type is {self.rope_type}")
        if self.rope_type != "linear" and not self.original_max_position_embeddings:
            raise ValueError(f"{self.rope_type} needs original_max_position_embeddings")
        if self.low_freq_factor >= self.high_freq_factor or self.beta_slow > self.beta_fast:
            raise ValueError("the bound for slow channels must be below that for fast ones")
        return self

    @property
    def magnitude(self) -> float:
        """The factor by which queries and keys are multiplied. It is 1 except under YaRN."""
        if self.attention_factor:
            return self.attention_factor
        if self.rope_type == "yarn":
            return 1 + math.log(self.factor) / 10
        return 1.0

    def settings(self) -> dict[str, Any]:
        """Return the keys that apply to this type of scaling, with their values."""
        unused = {key for key, owner in _ROPE_TYPE_BY_KEY.items() if owner != self.rope_type}
        if self.rope_type == "linear":
            unused.add("original_max_position_embeddings")
        return self.model_dump(exclude=unused, exclude_none=True)

    def __str__(self) -> str:
        return f"{self.rope_type} x {self.factor:g}"


class Rope(NamedTuple):
    """All the settings that decide one layer's rotation angles."""

    channels: int  # of one head
    base: float
    scaling: RopeScaling | None
    interleaved: bool  # whether neighbouring channels form the pairs, and not the head's two halves
