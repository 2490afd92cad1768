"""Measures how far the new training data has drifted from the live model's training data."""

import collections
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from evaluation.data_gate.finding import Finding
from preprocessing.label_names import LabelMap, label_key
from preprocessing.labels.by_task import label_reader_for
from preprocessing.records import DataSummary
from registry.records import JobProfile


class _Drift(NamedTuple):
    size: float
    report_above: float
    severe_above: float
    message: str


def check_drift(new: JobProfile, live: JobProfile, label_map: LabelMap) -> list[Finding]:
    findings = []
    for size, report_above, severe_above, message in (
        *_class_drift(new, live, label_map),
        *_numeric_label_drift(new, live),
        _size_drift(new.data, live.data),
        *_token_drift(new, live),
    ):
        if size > severe_above:
            remedy = "Check that these are the right files and columns."
            findings.append(Finding(f"{message} {remedy}", severe=True))
        elif size > report_above:
            findings.append(Finding(message))
    return findings


def _class_drift(new: JobProfile, live: JobProfile, label_map: LabelMap) -> Iterator[_Drift]:
    """Compares only the classes that both have. `check_classes` reports the new and missing ones."""
    histograms = [_counts_by_key(profile.label_counts, label_map) for profile in (new, live)]
    if shared := sorted(set(+histograms[0]) & set(+histograms[1])):  # unary plus drops zero counts
        counts = np.array([[histogram[key] for key in shared] for histogram in histograms])
        distance, (now, before) = _total_variation(*counts), counts / counts.sum(axis=1, keepdims=True)
        largest = np.argmax(now - before)
        message = (
            f"The mix of labels has shifted by {distance:.0%} (total variation distance); "
            f"{shared[largest]!r} rose from {before[largest]:.0%} to {now[largest]:.0%}."
        )
        yield _Drift(distance, 0.1, 0.5, message)


def _numeric_label_drift(new: JobProfile, live: JobProfile) -> Iterator[_Drift]:
    """Compares the label statistics, which a profile has only if its labels are numbers."""
    now, before = (label_reader_for(job.task).mean_and_std(job.task_options) for job in (new, live))
    if now and before:
        (mean, std), (old_mean, old_std) = now, before
        message = f"The labels' mean is {mean:.4g}; it was {old_mean:.4g}."
        yield _Drift(abs(mean - old_mean) / old_std, 0.25, 2, message)
        message = f"The labels' standard deviation is {std:.4g}; it was {old_std:.4g}."
        yield _Drift(max(std / old_std, old_std / std), 1.5, 4, message)


def _size_drift(new: DataSummary, live: DataSummary) -> _Drift:
    if before := live.distinct_training_texts:
        noun, now = "different training texts", new.distinct_training_texts
    else:  # release 0.3 counted only rows
        noun, now, before = "training rows", new.rows["train"], live.rows["train"]
    return _Drift(before / now, 1.25, 5, f"There are {now:,} {noun}, down from {before:,}.")


def _token_drift(new: JobProfile, live: JobProfile) -> Iterator[_Drift]:
    if new.encoder.digest != live.encoder.digest:
        return  # token counts are comparable only under the same vocabulary
    now, before = new.tokens, live.tokens
    length, old_length = now.median_length, before.median_length
    message = f"The median text has {length} tokens; it had {old_length}."
    yield _Drift(max(length, old_length) / min(length, old_length), 1.5, 4, message)
    unknown, old_unknown = now.unknown_share, before.unknown_share
    message = f"{unknown:.1%} of tokens are unknown, up from {old_unknown:.1%}."
    yield _Drift(unknown - old_unknown, 0.01, 0.05, message)
    distance = _total_variation(now.vocabulary_counts, before.vocabulary_counts)
    message = f"The vocabulary has shifted by {distance:.0%} (total variation distance)."
    yield _Drift(distance, 0.1, 0.3, message)


def _counts_by_key(label_counts: Mapping[str, int], label_map: LabelMap) -> collections.Counter[str]:
    counts: collections.Counter[str] = collections.Counter()
    for old_name, count in label_counts.items():
        if name := label_map(old_name):
            counts[label_key(name)] += count
    return counts


def _total_variation(first: Sequence[int], second: Sequence[int]) -> float:
    """Returns the total variation distance of two histograms, minus that expected from sampling alone."""
    counts = np.array([first, second], float)
    totals = counts.sum(axis=1)
    if not totals.all():
        return 0.0
    distance = np.abs(counts[0] / totals[0] - counts[1] / totals[1]).sum() / 2
    pooled = counts.sum(axis=0) / totals.sum()
    noise = np.sqrt(pooled * (1 - pooled) * (1 / totals).sum() / (2 * np.pi)).sum()
    return float(distance - noise)
