"""JSON has no NaN or infinity."""

import math
from typing import Any


def finite_or_null(value: Any) -> Any:
    """Also of what lists and objects hold."""
    if isinstance(value, dict):
        return {name: finite_or_null(own) for name, own in value.items()}
    if isinstance(value, list):
        return list(map(finite_or_null, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value
