"""The result of a check on new data."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Finding:
    message: str
    # A severe finding stops the run before training. Its message ends with what to do about it.
    severe: bool = False
