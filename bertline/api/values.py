"""Converts the values of NumPy, pandas and similar libraries to the plain ones that JSON can hold."""

import math
from collections.abc import Iterable
from typing import Any

# The classes of pandas' missing values. pandas itself may not be installed.
_MISSING_TYPES = ("NAType", "NaTType")


def plain_value(value: Any) -> Any:
    """Returns None for a missing value, and text for what JSON has no type for, such as a date or a path."""
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, float):
        # One missing label makes pandas store the classes 1 and 2 as 1.0 and 2.0.
        return None if math.isnan(value) else int(value) if value.is_integer() else float(value)
    if type(value).__name__ in _MISSING_TYPES:
        return None
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    if hasattr(value, "items"):
        return {str(plain_value(key)): plain_value(item) for key, item in value.items()}
    if hasattr(value, "tolist"):
        return plain_value(value.tolist())
    return list(map(plain_value, value)) if isinstance(value, Iterable) else str(value)
