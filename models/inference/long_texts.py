"""Tags a very long text in overlapping segments, since tokenizing needs 200 bytes of memory per character."""

from collections.abc import Callable

import numpy as np

from models.tasks.base import Predictions

SEGMENT_CHARACTERS = 200_000
# Each segment is read with this much context on both sides, which is more than a 512-token window holds.
_CONTEXT_CHARACTERS = 5_000


def tag_in_segments(tag: Callable[[str], Predictions], text: str) -> Predictions:
    """Returns the predictions for `text` as a batch of one. `tag` does the same for one segment."""
    segments, last_entity_end = [], 0
    for start in range(0, len(text), SEGMENT_CHARACTERS):
        end, offset = start + SEGMENT_CHARACTERS, max(start - _CONTEXT_CHARACTERS, 0)
        predictions = tag(text[offset : end + _CONTEXT_CHARACTERS])
        entities = {name: values[0] for name, values in predictions.items() if name != "count"}
        entities |= {name: entities[name] + offset for name in ("starts", "ends")}
        # An entity belongs to the segment in which it starts, and may not overlap an earlier one.
        is_kept = (entities["starts"] >= max(start, last_entity_end)) & (entities["starts"] < end)
        segments.append({name: values[is_kept] for name, values in entities.items()})
        last_entity_end = entities["ends"][is_kept].max(initial=last_entity_end)
    joined = {name: np.concatenate([segment[name] for segment in segments])[None] for name in segments[0]}
    return joined | {"count": np.array([joined["starts"].shape[1]])}
