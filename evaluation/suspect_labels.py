"""Finds labels that are probably wrong, from the out-of-fold predictions of a head on the frozen encoder."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from models.tasks.base import Task
from models.tasks.label_noise import LIKELY_WRONG, probability_wrong
from models.training.frozen import OutOfFoldPredictions
from preprocessing.features import KEY, LABEL, ROW
from preprocessing.hashing import SPLITS
from preprocessing.labels.base import Rows

_MAX_SUSPECTS = 2000


def find_suspects(
    task: Task, out_of_fold: Sequence[OutOfFoldPredictions], splits: Sequence[Rows], seen_keys: np.ndarray
) -> dict[str, Any]:
    """Returns the number of rows checked, and the rows whose label is more likely wrong than right.

    Both sequences hold the training split and then the validation split, with the columns LABEL, KEY and
    ROW. Rows in `seen_keys` are skipped, because an earlier run trained the encoder on their labels.
    """
    if not (out_of_fold and task.finds_suspect_labels):
        return {"checked": 0, "rows": []}
    validation = task.objective.validate(out_of_fold[1].outputs, out_of_fold[1].targets)
    split_ids = np.repeat(range(len(out_of_fold)), [len(part.rows) for part in out_of_fold])
    indices, outputs, targets = (np.concatenate(column) for column in zip(*out_of_fold, strict=True))
    keys = np.concatenate([split[KEY][part.rows] for part, split in zip(out_of_fold, splits, strict=True)])
    unseen = ~np.isin(keys, seen_keys)
    if not unseen.any():
        return {"checked": 0, "rows": []}
    split_ids, indices, outputs, targets = (array[unseen] for array in (split_ids, indices, outputs, targets))
    p_wrong = probability_wrong(task.objective.label_likelihoods(outputs, targets))
    losses = task.objective.losses(outputs, targets).numpy()
    ranked = np.flatnonzero(p_wrong > LIKELY_WRONG)
    ranked = ranked[np.lexsort((-losses[ranked], -p_wrong[ranked]))][:_MAX_SUSPECTS]
    if not len(ranked):
        return {"checked": len(indices), "rows": []}
    rows = {LABEL: [splits[split_ids[row]][LABEL][indices[row]] for row in ranked]}
    predictions = task.head.predictions(outputs[ranked], validation)
    suggestions = task.metrics.format_prediction(predictions, rows)
    disagreements = task.metrics.contradicts_label(predictions, rows, validation)
    suspects = [
        {
            "split": SPLITS[split_ids[row]],
            "row": int(splits[split_ids[row]][ROW][indices[row]]),
            "suggested": suggestion,
            "probability": round(float(p_wrong[row]), 4),
        }
        for row, suggestion, disagrees in zip(ranked, suggestions, disagreements, strict=True)
        if disagrees
    ]
    return {"checked": len(indices), "rows": suspects}
