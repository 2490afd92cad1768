"""Tags a very long text in overlapping segments, since tokenizing takes 200 bytes a character."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from models.tasks.base import Predictions

SEGMENT_CHARACTERS = 200_000
# Each segment is read with this much of its neighbours, which is more than a window of 512 tokens holds.
_CONTEXT_CHARACTERS = 5_000


def tag_in_segments(tag: Callable[[str], Predictions], text: str) -> Predictions:
    """Returns the outputs of a call with one text. `tag` makes that call for a shorter one."""
    parts, reached = [], 0
    for start in range(0, len(text), SEGMENT_CHARACTERS):
        end, first = start + SEGMENT_CHARACTERS, max(start - _CONTEXT_CHARACTERS, 0)
        found = {
            name: values[0]
            for name, values in tag(text[first : end + _CONTEXT_CHARACTERS]).items()
            if name != "count"
        }
        found |= {name: found[name] + first for name in ("starts", "ends")}
        # An entity belongs to the segment in which it starts.
        kept = (found["starts"] >= max(start, reached)) & (found["starts"] < end)
        parts.append({name: values[kept] for name, values in found.items()})
        reached = found["ends"][kept].max(initial=reached)
    joined = {name: np.concatenate([part[name] for part in parts])[None] for name in parts[0]}
    return joined | {"count": np.array([joined["starts"].shape[1]])}
