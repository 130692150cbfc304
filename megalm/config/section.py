"""What all sections of a config share."""

from typing import Annotated, Any, Literal, get_origin

from pydantic import BaseModel, ConfigDict, Field, model_validator

Share = Annotated[float, Field(ge=0, le=1)]
BelowOne = Annotated[float, Field(ge=0, lt=1)]


class Section(BaseModel):
    model_config = ConfigDict(
        frozen=True, extra="forbid", coerce_numbers_to_str=True, allow_inf_nan=False
    )

    @model_validator(mode="before")
    @classmethod
    def _ignore_case_of_choices(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        return values | {
            name: values[name].lower()
            for name, field in cls.model_fields.items()
            if get_origin(field.annotation) is Literal and isinstance(values.get(name), str)
        }
