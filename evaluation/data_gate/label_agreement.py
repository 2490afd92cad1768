"""Checks the labels of new rows against the live model's predictions.

A labelling error such as two swapped classes also reaches the test rows, so a candidate trained on it looks
better than the live model. The error shows in another way: the live model, which used to be good at those
classes, now contradicts their labels, and always with the same prediction.
"""

from __future__ import annotations

import collections
import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import scipy.stats

from evaluation.data_gate.finding import Finding
from evaluation.data_gate.label_changes import label_map_option
from evaluation.evaluated_model import PushedModel
from evaluation.gate import CLASS
from models.tasks.base import PredictionRecord
from preprocessing.label_names import label_key

# The probability of a false alarm. It is divided among all classes and all subsets of rows.
_ALPHA = 0.01
_MIN_ROWS = 4
# A class has few test rows, so its rates are smoothed with a prior worth this many rows. The prior has the
# model's overall confusion rate, and assigns this fraction of it to the one wrong class being tested.
_PRIOR_ROWS, _PRIOR_CONCENTRATION = 10, 0.5
# A confusion counts if the other label is on this fraction of the rows predicted as a class, among those with
# either label. A smaller fraction is enough if the two classes are confused in both directions.
_ONE_WAY_FRACTION, _MUTUAL_FRACTION = 0.5, 0.2
# The model also contradicts hard examples, but with low confidence. On mislabelled rows, its mean confidence
# is at least this fraction of its recall for the predicted class.
_MIN_RELATIVE_CONFIDENCE = 0.85
# A class is absent from the new labels if it has under the first fraction of the rows expected from the other
# classes' growth, while the model still finds at least the second fraction.
_ABSENT_FRACTION, _FOUND_FRACTION = 0.2, 0.5
_WEAK_RECALL = 1 / 3

type Pair = tuple[str | None, str | None]  # a label and a prediction, both normalized by `label_key`


@dataclass(frozen=True)
class _TestHistory:
    """The live model's results on the test split when it was pushed. The key None means "no class"."""

    support: collections.Counter[str | None]
    correct: collections.Counter[str | None]
    confusions: collections.Counter[Pair] | None

    @classmethod
    def of(cls, live: PushedModel) -> _TestHistory:
        def key(name: str | None) -> str | None:
            return _key(name and live.label_map(name))

        support: collections.Counter[str | None] = collections.Counter()
        correct, confusions = support.copy(), collections.Counter[Pair]()
        if live.manifest.confusions is None:
            # Release 0.3 stored each class's score, but no confusion matrix.
            for metrics in live.manifest.gate.slices:
                if metrics.by == CLASS:
                    support[key(metrics.value)] += metrics.rows
                    correct[key(metrics.value)] += round(metrics.rows * metrics.score)
            return cls(support, correct, None)
        for label, predicted, count in live.manifest.confusions:
            support[key(label)] += count
            correct[key(label)] += count * (key(label) == key(predicted))
            confusions[key(label), key(predicted)] += count
        return cls(support, correct, confusions)

    @functools.cached_property
    def error_rate(self) -> float:
        """The fraction of labels that the model got wrong, with add-one smoothing."""
        total = self.support.total() - self.support[None]
        return (total - self.correct.total() + self.correct[None] + 1) / (total + 2)

    @functools.cached_property
    def confusion_rate(self) -> float:
        """Like `error_rate`, but labels and entities for which nothing was predicted are not errors."""
        if self.confusions is None:
            return self.error_rate
        confused = sum(count for (a, b), count in self.confusions.items() if a and b and a != b)
        return (confused + 1) / (self.support.total() - self.support[None] + 2)

    def recall(self, name: str | None) -> float:
        return (self.correct[name] + _PRIOR_ROWS * (1 - self.error_rate)) / (self.support[name] + _PRIOR_ROWS)

    def p_value(self, pair: Pair, confused: int, rows: int) -> float:
        """Returns the probability of `confused` or more such mistakes in `rows` correctly labelled rows."""
        support = self.support[pair[0]]
        before = support - self.correct[pair[0]] if self.confusions is None else self.confusions[pair]
        prior = _PRIOR_ROWS * _PRIOR_CONCENTRATION * self.confusion_rate
        others = support + _PRIOR_ROWS - before - prior
        return float(scipy.stats.betabinom.sf(confused - 1, rows, before + prior, others))


class AgreementCheck:
    """Tests several subsets of rows against the live model, and reports each pair of classes only once."""

    def __init__(self, live: PushedModel, class_counts: dict[str, int], subsets: int) -> None:
        """`class_counts` describes the live version's data. `subsets` is the number of calls to `check`."""
        self._history = _TestHistory.of(live)
        self._class_counts = {label_key(name): count for name, count in class_counts.items() if count}
        self._names = {label_key(name): name for name in class_counts}
        self._alpha = _ALPHA / (subsets * max(len(self._class_counts), 1))
        self._reported: set[frozenset[str | None]] = set()

    def check(self, records: Sequence[PredictionRecord], description: str) -> Iterator[Finding]:
        """Yields swapped, renamed and removed classes. `description` names the rows, as in "new rows"."""
        spellings = {_key(name): name for record in records for name in (record.true, record.predicted)}
        confidences: dict[Pair, list[float]] = collections.defaultdict(list)
        for record in records:
            confidences[_key(record.true), _key(record.predicted)].append(record.probability)
        counts = collections.Counter({pair: len(values) for pair, values in confidences.items()})
        support = collections.Counter(_key(record.true) for record in records)

        def p_value(pair: Pair, min_fraction: float) -> float:
            label, predicted = pair
            if label == predicted or label not in self._class_counts or predicted not in self._class_counts:
                return 1.0
            if counts[pair] < max(_MIN_ROWS, min_fraction * (counts[pair] + counts[predicted, predicted])):
                return 1.0
            if np.mean(confidences[pair]) < _MIN_RELATIVE_CONFIDENCE * self._history.recall(predicted):
                return 1.0
            return self._history.p_value(pair, counts[pair], support[label])

        for (label, predicted), count in counts.most_common():
            both_ways = [p_value(pair, _MUTUAL_FRACTION) for pair in ((label, predicted), (predicted, label))]
            is_swap = max(both_ways) < _ALPHA and both_ways[0] * both_ways[1] < self._alpha**1.5
            is_significant = is_swap or p_value((label, predicted), _ONE_WAY_FRACTION) < self._alpha
            if is_significant and self._is_first_report(label, predicted):
                first, second = spellings[label], spellings[predicted]
                reverse = f", and the reverse for {counts[predicted, label]:,} of {support[predicted]:,}"
                yield Finding(
                    f"The labels {first!r} and {second!r} seem to be {'swapped' if is_swap else 'mixed up'} "
                    f"in the {description}: the live model predicts {second!r} for {count:,} of "
                    f"{support[label]:,} that are labelled {first!r}{reverse * is_swap}. It rarely did so on "
                    "its own test rows. Correct the labels, or declare a merge in label_map.",
                    severe=True,
                )
        for name, successor, count in self._absent_classes(counts, support):
            if self._is_first_report(name):
                old, new = spellings.get(name) or self._names[name], spellings.get(successor)
                evidence = f"the new label {new!r} is about as frequent as {old!r} used to be"
                if count >= _MIN_ROWS:
                    labelled = f"are labelled {new!r}" if new else "lack it"
                    evidence = f"the live model predicts it for {count:,} that {labelled}"
                yield Finding(
                    f"The label {old!r} is on {support[name]:,} of the {description}, but {evidence}. "
                    f"Correct the labels, or declare the {'rename' if new else 'removal'} with "
                    f"{label_map_option(old, new or 'null')}.",
                    severe=True,
                )

    def _absent_classes(
        self, counts: collections.Counter[Pair], support: collections.Counter[str | None]
    ) -> Iterator[tuple[str, str | None, int]]:
        """Yields each class that the labels now lack, the label that replaced it, and on how many rows."""
        growth = {name: support[name] / count for name, count in self._class_counts.items()}
        new_classes = [name for name in support if name and name not in growth]
        for name in growth if len(growth) > 1 else ():
            median_growth = float(np.median([value for other, value in growth.items() if other != name]))
            expected, recall = median_growth * self._class_counts[name], self._history.recall(name)
            if (
                support[name] >= _ABSENT_FRACTION * expected
                or scipy.stats.poisson.cdf(support[name], expected) >= self._alpha
            ):
                continue
            for successor in sorted(new_classes, key=lambda new_class: -counts[new_class, name]):
                # After a rename, the model predicts the old class for most rows of its successor. It does
                # not for a new class that only resembles the old one.
                findable, count = max(expected, support[successor]) * recall, counts[successor, name]
                is_found = count >= max(_MIN_ROWS, _FOUND_FRACTION * findable)
                # With low recall the predictions say little, so the sizes of the two classes decide.
                has_same_size = 0.5 <= support[successor] / expected <= 2
                if is_found or (recall < _WEAK_RECALL and not support[name] and has_same_size):
                    yield name, successor, count
            found = sum(count for (_, predicted), count in counts.items() if predicted == name)
            min_unlabelled = max(_MIN_ROWS, _FOUND_FRACTION * max(expected * recall, found))
            if support[name] < _ABSENT_FRACTION * found and counts[None, name] >= min_unlabelled:
                yield name, None, counts[None, name]

    def _is_first_report(self, *names: str | None) -> bool:
        """Returns whether these classes have not been reported yet, and marks them as reported."""
        is_first = frozenset(names) not in self._reported
        self._reported.add(frozenset(names))
        return is_first


def _key(name: str | None) -> str | None:
    return label_key(name) if name else None
