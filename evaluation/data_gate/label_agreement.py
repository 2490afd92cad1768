"""Checks the labels of new rows against the live model's answers.

A fault such as two swapped classes also reaches the test rows, so a candidate that learns it looks better
than the live model. What gives it away is that the live model, which was good at those classes, now
contradicts their labels, and always with the same answer.
"""

from __future__ import annotations

import collections
import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import scipy.stats

from evaluation.data_gate.finding import Finding
from evaluation.data_gate.label_changes import declaration
from evaluation.gate import CLASS
from evaluation.judged_model import JudgedModel
from models.tasks.base import PredictionRecord
from preprocessing.label_names import label_key

# The probability of a false alarm, shared among all classes and all sets of rows.
_LEVEL = 0.01
_FEWEST_ROWS = 4
# A class's own test rows are few, so they are joined by this many rows with the model's overall confusion
# rate, of which this share goes to the one other class.
_PRIOR_ROWS, _PRIOR_CONCENTRATION = 10, 0.5
# Of the rows that the model takes for one class, this share must have the other label. Less is enough if the
# same happens in the other direction.
_ONE_WAY_SHARE, _MUTUAL_SHARE = 0.5, 0.2
# Hard examples are also answered wrongly, but with little confidence. Mislabelled rows are answered with at
# least this fraction of the confidence that is usual for the class.
_CONFIDENCE = 0.85
# A class is absent from the new labels if it has under this fraction of the rows that it would have had at
# the other classes' growth, although the model finds at least this fraction.
_ABSENT, _STILL_FOUND = 0.2, 0.5
_WEAK_RECALL = 1 / 3

type Pair = tuple[str | None, str | None]  # a label and an answer, as `label_key` spells them


def count_confusions(calls: Sequence[PredictionRecord]) -> list[tuple[str | None, str | None, int]]:
    """Returns how often each label got each answer, as a version stores it."""
    return [(*pair, count) for pair, count in collections.Counter(call[:2] for call in calls).most_common()]


@dataclass(frozen=True)
class _Record:
    """How the live model did on its own test rows."""

    rows: collections.Counter[str | None]
    right: collections.Counter[str | None]
    confusions: collections.Counter[Pair] | None

    @classmethod
    def of(cls, live: JudgedModel) -> _Record:
        def key(name: str | None) -> str | None:
            return _key(name and live.label_map(name))

        rows: collections.Counter[str | None] = collections.Counter()
        right, confusions = rows.copy(), collections.Counter[Pair]()
        if "confusions" not in live.manifest:
            # Release 0.3 stored each class's score, but not which class its mistakes went to.
            for one in (one for one in live.manifest["gate"]["slices"] if one["by"] == CLASS):
                rows[key(one["value"])] += one["rows"]
                right[key(one["value"])] += round(one["rows"] * one["score"])
            return cls(rows, right, None)
        for label, answer, count in live.manifest["confusions"]:
            rows[key(label)] += count
            right[key(label)] += count * (key(label) == key(answer))
            confusions[key(label), key(answer)] += count
        return cls(rows, right, confusions)

    @functools.cached_property
    def error_rate(self) -> float:
        rows = self.rows.total() - self.rows[None]
        return (rows - self.right.total() + self.right[None] + 1) / (rows + 2)

    @functools.cached_property
    def confusion_rate(self) -> float:
        """How often it gives another class. Labels and entities that it misses altogether do not count."""
        if self.confusions is None:
            return self.error_rate
        confused = sum(count for (a, b), count in self.confusions.items() if a and b and a != b)
        return (confused + 1) / (self.rows.total() - self.rows[None] + 2)

    def recall(self, name: str | None) -> float:
        return (self.right[name] + _PRIOR_ROWS * (1 - self.error_rate)) / (self.rows[name] + _PRIOR_ROWS)

    def p_value(self, pair: Pair, confused: int, rows: int) -> float:
        """Returns the probability of so many such mistakes in `rows` rows, if the labels are as they were."""
        label = pair[0]
        before = self.rows[label] - self.right[label] if self.confusions is None else self.confusions[pair]
        prior = _PRIOR_ROWS * _PRIOR_CONCENTRATION * self.confusion_rate
        others = self.rows[label] + _PRIOR_ROWS - before - prior
        return float(scipy.stats.betabinom.sf(confused - 1, rows, before + prior, others))


class AgreementCheck:
    """Tests several sets of rows against one live model, and reports each pair of classes once."""

    def __init__(self, live: JudgedModel, class_counts: dict[str, int], sets: int) -> None:
        """`class_counts` are those of the live version's data. `sets` is the number of calls to `check`."""
        self._record = _Record.of(live)
        self._counts = {label_key(name): count for name, count in class_counts.items() if count}
        self._names = {label_key(name): name for name in class_counts}
        self._level = _LEVEL / (sets * max(len(self._counts), 1))
        self._reported: set[frozenset[str | None]] = set()

    def check(self, calls: Sequence[PredictionRecord], what: str) -> Iterator[Finding]:
        """`what` names the rows in a message, such as "new rows"."""
        spelling = {_key(name): name for call in calls for name in call[:2]}
        confidences: dict[Pair, list[float]] = collections.defaultdict(list)
        for call in calls:
            confidences[_key(call.true), _key(call.predicted)].append(call.probability)
        counts = collections.Counter({pair: len(values) for pair, values in confidences.items()})
        labelled = collections.Counter(_key(call.true) for call in calls)

        def p_value(pair: Pair, share: float) -> float:
            label, answer = pair
            if label == answer or label not in self._counts or answer not in self._counts:
                return 1.0
            if counts[pair] < max(_FEWEST_ROWS, share * (counts[pair] + counts[answer, answer])):
                return 1.0
            if np.mean(confidences[pair]) < _CONFIDENCE * self._record.recall(answer):
                return 1.0
            return self._record.p_value(pair, counts[pair], labelled[label])

        for (label, answer), count in counts.most_common():
            both = [p_value(pair, _MUTUAL_SHARE) for pair in ((label, answer), (answer, label))]
            is_swap = max(both) < _LEVEL and both[0] * both[1] < self._level**1.5
            if not (is_swap or p_value((label, answer), _ONE_WAY_SHARE) < self._level):
                continue
            if self._is_news(label, answer):
                first, second = spelling[label], spelling[answer]
                reverse = f", and {counts[answer, label]:,} of {labelled[answer]:,} the other way round"
                yield Finding(
                    f"The labels {first!r} and {second!r} seem to be {'swapped' if is_swap else 'mixed up'} "
                    f"in the {what}: the live model takes {count:,} of {labelled[label]:,} that are labelled "
                    f"{first!r} for {second!r}{reverse * is_swap}, which it rarely did on its own test rows. "
                    "Correct the labels, or declare a merge in label_map.",
                    severe=True,
                )
        for name, instead, count in self._absent_classes(counts, labelled):
            if self._is_news(name):
                old, new = spelling.get(name) or self._names[name], spelling.get(instead)
                evidence = (
                    f"the live model finds it in {count:,} that "
                    + (f"are labelled {new!r}" if new else "lack it")
                    if count >= _FEWEST_ROWS
                    else f"the new label {new!r} is on about as many as it used to be"
                )
                yield Finding(
                    f"The label {old!r} is on {labelled[name]:,} of the {what}, but {evidence}. Correct the "
                    f"labels, or declare the {'rename' if new else 'removal'} with "
                    f"{declaration(old, new or 'null')}.",
                    severe=True,
                )

    def _absent_classes(
        self, counts: collections.Counter[Pair], labelled: collections.Counter[str | None]
    ) -> Iterator[tuple[str, str | None, int]]:
        """Yields each class that is no longer labelled, the label that its rows have, and their number."""
        growth = {name: labelled[name] / count for name, count in self._counts.items()}
        new_classes = [name for name in labelled if name and name not in growth]
        for name in growth if len(growth) > 1 else ():
            usual = float(np.median([value for other, value in growth.items() if other != name]))
            expected, recall = usual * self._counts[name], self._record.recall(name)
            if (
                labelled[name] >= _ABSENT * expected
                or scipy.stats.poisson.cdf(labelled[name], expected) >= self._level
            ):
                continue
            for successor in sorted(new_classes, key=lambda one: -counts[one, name]):
                # A renamed class has about the same rows as its successor, unlike a new class that resembles
                # it.
                findable, count = max(expected, labelled[successor]) * recall, counts[successor, name]
                is_found = count >= max(_FEWEST_ROWS, _STILL_FOUND * findable)
                # A model that seldom finds the class cannot testify, so the numbers of rows must.
                is_replaced = (
                    recall < _WEAK_RECALL
                    and not labelled[name]
                    and 0.5 <= labelled[successor] / expected <= 2
                )
                if is_found or is_replaced:
                    yield name, successor, count
            found = sum(count for (_, answer), count in counts.items() if answer == name)
            least = max(_FEWEST_ROWS, _STILL_FOUND * max(expected * recall, found))
            if labelled[name] < _ABSENT * found and counts[None, name] >= least:
                yield name, None, counts[None, name]

    def _is_news(self, *names: str | None) -> bool:
        is_news = frozenset(names) not in self._reported
        self._reported.add(frozenset(names))
        return is_news


def _key(name: str | None) -> str | None:
    return label_key(name) if name else None
