"""Making values fit for JSON, which has no NaN or infinity."""

import math
from typing import Any


def finite_or_null(value: Any) -> Any:
    """Return `value` with None in place of each NaN or infinity, also within containers."""
    if isinstance(value, dict):
        return {key: finite_or_null(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [finite_or_null(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return value
