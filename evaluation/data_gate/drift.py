"""How far new training data has moved from the data that the live model learnt from."""

from __future__ import annotations

import collections
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from evaluation.data_gate.finding import Finding
from preprocessing.label_names import LabelMap, label_key


def drift(new: Mapping[str, Any], live: Mapping[str, Any], label_map: LabelMap) -> list[Finding]:
    """Both arguments are profiles, as the Profile step writes them and each manifest repeats."""
    findings = []

    def measure(value: float, notable: float, severe: float, message: str) -> None:
        if value > severe:
            findings.append(
                Finding(f"{message} Check that these are the right files and columns.", severe=True)
            )
        elif value > notable:
            findings.append(Finding(message))

    # New and missing classes are findings of their own.
    labels = [_by_key(profile["label_counts"], label_map) for profile in (new, live)]
    shared = sorted(set(+labels[0]) & set(+labels[1]))
    if shared:
        counts = np.array([[one[key] for key in shared] for one in labels])
        moved, (now, then) = _moved_share(*counts), counts / counts.sum(axis=1, keepdims=True)
        most = np.argmax(now - then)
        measure(
            moved,
            0.1,
            0.5,
            f"The mix of labels has shifted by {moved:.0%} (total variation distance); {shared[most]!r} rose "
            f"from {then[most]:.0%} to {now[most]:.0%}.",
        )
    options = [profile.get("task_options", {}) for profile in (new, live)]
    if all("spread" in one for one in options):
        (mean, spread), (old_mean, old_spread) = ((one["mean"], one["spread"]) for one in options)
        measure(
            abs(mean - old_mean) / old_spread,
            0.25,
            2,
            f"The labels' mean is {mean:.4g}; it was {old_mean:.4g}.",
        )
        change = max(spread / old_spread, old_spread / spread)
        measure(change, 1.5, 4, f"The labels' standard deviation is {spread:.4g}; it was {old_spread:.4g}.")

    # Release 0.3 counted rows only.
    if "distinct_training_texts" in live["data"]:
        what, (rows, before) = (
            "different training texts",
            (one["data"]["distinct_training_texts"] for one in (new, live)),
        )
    else:
        what, (rows, before) = "training rows", (one["data"]["rows"]["train"] for one in (new, live))
    measure(before / rows, 1.25, 5, f"There are {rows:,} {what}, down from {before:,}.")
    # Token counts mean something only between runs with one vocabulary.
    if new["encoder"]["digest"] == live["encoder"]["digest"]:
        now, then = new["tokens"], live["tokens"]
        lengths = now["median_length"], then["median_length"]
        measure(
            max(lengths) / min(lengths),
            1.5,
            4,
            f"The median text has {lengths[0]} tokens; it had {lengths[1]}.",
        )
        unknown = now["unknown_share"], then["unknown_share"]
        measure(
            unknown[0] - unknown[1],
            0.01,
            0.05,
            f"{unknown[0]:.1%} of tokens are unknown, up from {unknown[1]:.1%}.",
        )
        moved = _moved_share(now["vocabulary_counts"], then["vocabulary_counts"])
        measure(moved, 0.1, 0.3, f"The vocabulary has shifted by {moved:.0%} (total variation distance).")
    return findings


def _by_key(label_counts: Mapping[str, int], label_map: LabelMap) -> collections.Counter[str]:
    counts: collections.Counter[str] = collections.Counter()
    for old, count in label_counts.items():
        if name := label_map(old):
            counts[label_key(name)] += count
    return counts


def _moved_share(first: Sequence[int], second: Sequence[int]) -> float:
    """The total variation distance of two histograms, less what sampling alone would give."""
    counts = np.array([first, second], float)
    totals = counts.sum(axis=1)
    if not totals.all():
        return 0.0
    distance = np.abs(counts[0] / totals[0] - counts[1] / totals[1]).sum() / 2
    pooled = counts.sum(axis=0) / totals.sum()
    noise = np.sqrt(pooled * (1 - pooled) * (1 / totals).sum() / (2 * np.pi)).sum()
    return float(distance - noise)
