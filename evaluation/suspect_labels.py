"""What simpler models say of the data: which labels are probably wrong, and what TF-IDF alone can reach."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import scipy.sparse

from models.tasks.base import Predictions, Rows, Task
from models.tasks.label_noise import LIKELY_WRONG, probability_wrong
from models.tasks.pooled import PooledTask
from models.training.frozen import OutOfFoldPredictions
from preprocessing.features import LABEL, TEXTS, WORD
from preprocessing.hashing import SPLITS

_MOST_SUSPECTS = 2000
# The baseline is one linear model for each class, so its time is in line with classes times rows.
_MOST_BASELINE_CLASSES, _MOST_TERMS = 300, 60_000
MOST_BASELINE_ROWS, _MOST_BASELINE_CHARACTERS = 20_000, 20_000_000
# A margin of 1 is about as sure as a logit of this.
_MARGIN_LOGITS = 3.0


def suspects(
    task: Task,
    out_of_fold: Sequence[OutOfFoldPredictions],
    labels: Sequence[Sequence[str]],
    unseen: Sequence[np.ndarray],
) -> dict[str, Any]:
    """Returns how many rows were checked, and those whose label is more likely wrong than right.

    The sequences are by split. `unseen` marks the rows that the encoder has not learnt in an earlier run.
    """
    if not (out_of_fold and isinstance(task, PooledTask)):
        return {"checked": 0, "rows": []}
    figures = task.validate(out_of_fold[1].outputs, out_of_fold[1].targets)
    splits = np.repeat(range(len(out_of_fold)), [len(one.rows) for one in out_of_fold])
    places, outputs, targets = (np.concatenate(column) for column in zip(*out_of_fold, strict=True))
    fair = np.concatenate([own[one.rows] for one, own in zip(out_of_fold, unseen, strict=True)])
    if not fair.any():
        return {"checked": 0, "rows": []}
    splits, places, outputs, targets = (values[fair] for values in (splits, places, outputs, targets))
    wrong, losses = (
        probability_wrong(task.label_likelihoods(outputs, targets)),
        task.losses(outputs, targets).numpy(),
    )
    likely = np.flatnonzero(wrong > LIKELY_WRONG)
    likely = likely[np.lexsort((-losses[likely], -wrong[likely]))][:_MOST_SUSPECTS]
    found: list[dict[str, Any]] = []
    if len(likely):
        rows = {LABEL: [labels[splits[row]][places[row]] for row in likely]}
        predictions = task.predictions(outputs[likely], figures)
        for row, suggested, disputed in zip(
            likely,
            task.format_prediction(predictions, rows),
            task.disputes(predictions, rows, figures),
            strict=True,
        ):
            if disputed:
                place = {"split": SPLITS[splits[row]], "row": int(places[row])}
                found.append(place | {"suggested": suggested, "probability": round(float(wrong[row]), 4)})
    return {"checked": len(places), "rows": found}


def has_baseline(task: Task) -> bool:
    return isinstance(task, PooledTask) and task.width <= _MOST_BASELINE_CLASSES


def tfidf_predictions(task: Task, train: Rows, validation: Rows, test: Rows) -> Predictions | None:
    """A linear model on words and pairs of words, calibrated on validation as ours is."""
    from sklearn.feature_extraction.text import TfidfVectorizer

    assert isinstance(task, PooledTask)
    # Counting pairs of words takes far more memory than the texts do, so very long ones are cut.
    most = _MOST_BASELINE_CHARACTERS // len(train[LABEL])
    vectorizer = TfidfVectorizer(
        preprocessor=lambda text: text[:most].lower(),
        token_pattern=WORD,
        ngram_range=(1, 2),
        sublinear_tf=True,
        max_features=_MOST_TERMS,
    )
    columns = [name for name in TEXTS if name in train]
    try:
        vectorizer.fit(text for name in columns for text in train[name])
    except ValueError:  # no text has a word
        return None

    def vectors(rows: Rows) -> Any:
        first, *second = (vectorizer.transform(rows[name]) for name in columns)
        return (
            scipy.sparse.hstack([first.multiply(second[0]), abs(first - second[0])], "csr")
            if second
            else first
        )

    outputs = _linear(
        vectors(train),
        task.targets(train[LABEL]),
        task.width,
        scipy.sparse.vstack([vectors(validation), vectors(test)]),
    )
    count = len(validation[LABEL])
    return task.predictions(outputs[count:], task.validate(outputs[:count], task.targets(validation[LABEL])))


def _linear(features: Any, targets: np.ndarray, width: int, asked: Any) -> np.ndarray:
    from sklearn.linear_model import Ridge
    from sklearn.svm import LinearSVC

    if targets.dtype.kind == "f":
        return Ridge().fit(features, targets).predict(asked)[:, None]

    def margins(true: np.ndarray) -> np.ndarray:
        if true.all() or not true.any():
            return np.full(asked.shape[0], 2.0 if true[0] else -2.0)
        return LinearSVC(dual=True, tol=0.1, random_state=0).fit(features, true).decision_function(asked)

    marks = targets if targets.ndim == 2 else targets[:, None] == np.arange(width)
    return _MARGIN_LOGITS * np.column_stack([margins(true) for true in marks.T])
