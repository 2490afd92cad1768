"""The report's baseline: a linear model on the TF-IDF of word unigrams and bigrams."""

from typing import Any

import numpy as np
import scipy.sparse

from models.inference.decoders import Predictions
from models.tasks.base import Task
from preprocessing.features import LABEL, TEXT_COLUMNS, WORD_PATTERN
from preprocessing.labels.base import Rows

# Each class gets a linear model, so the training time is proportional to classes times rows.
_MAX_CLASSES, MAX_BASELINE_ROWS = 300, 20_000
_MAX_TERMS, _MAX_TOTAL_CHARACTERS = 60_000, 20_000_000
# An SVM margin of 1 is about as confident as a logit of this size.
_LOGITS_PER_MARGIN = 3.0


def has_baseline(task: Task) -> bool:
    return task.has_tfidf_baseline and task.objective.width <= _MAX_CLASSES


def tfidf_predictions(task: Task, train: Rows, validation: Rows, test: Rows) -> Predictions | None:
    """Returns the test predictions, calibrated on `validation` like the model's, or None without words."""
    from sklearn.feature_extraction.text import TfidfVectorizer

    # Counting bigrams takes far more memory than the texts do, so very long texts are truncated.
    max_characters = _MAX_TOTAL_CHARACTERS // len(train[LABEL])
    vectorizer = TfidfVectorizer(
        preprocessor=lambda text: text[:max_characters].lower(),
        token_pattern=WORD_PATTERN,
        ngram_range=(1, 2),
        sublinear_tf=True,
        max_features=_MAX_TERMS,
    )
    columns = [name for name in TEXT_COLUMNS if name in train]
    try:
        vectorizer.fit(text for name in columns for text in train[name])
    except ValueError:  # no text contains a word
        return None

    def vectorize(rows: Rows) -> Any:
        if len(columns) == 1:
            return vectorizer.transform(rows[columns[0]])
        first, second = (vectorizer.transform(rows[name]) for name in columns)
        return scipy.sparse.hstack([first.multiply(second), abs(first - second)], "csr")

    held_out = scipy.sparse.vstack([vectorize(validation), vectorize(test)])
    objective = task.objective
    outputs = _fit_and_predict(vectorize(train), objective.targets(train[LABEL]), objective.width, held_out)
    validation_outputs, test_outputs = np.split(outputs, [len(validation[LABEL])])
    calibration = objective.validate(validation_outputs, objective.targets(validation[LABEL]))
    return task.head.predictions(test_outputs, calibration)


def _fit_and_predict(features: Any, targets: np.ndarray, class_count: int, held_out: Any) -> np.ndarray:
    """Returns the outputs on `held_out` of a ridge regression for numbers, or else of one-vs-rest SVMs."""
    from sklearn.linear_model import Ridge
    from sklearn.svm import LinearSVC

    if targets.dtype.kind == "f":
        return np.reshape(Ridge().fit(features, targets).predict(held_out), (-1, 1))

    def margins(in_class: np.ndarray) -> np.ndarray:
        if in_class.all() or not in_class.any():
            return np.full(held_out.shape[0], 2.0 if in_class[0] else -2.0)
        svm = LinearSVC(dual=True, tol=0.1, random_state=0)
        return np.asarray(svm.fit(features, in_class).decision_function(held_out))

    indicators = targets if targets.ndim == 2 else targets[:, None] == np.arange(class_count)
    return np.column_stack([_LOGITS_PER_MARGIN * margins(in_class) for in_class in indicators.T])
