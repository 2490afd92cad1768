"""How far new training data has moved from the data that the live model learnt from."""

from __future__ import annotations

import collections
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from preprocessing.classes import label_key


@dataclass(frozen=True)
class Finding:
    message: str
    severe: bool = False


def drift(new: Mapping[str, Any], live: Mapping[str, Any]) -> list[Finding]:
    """Both arguments are profiles, as the Profile step writes them and each manifest repeats."""
    findings = []

    def measure(value: float, notable: float, severe: float, message: str) -> None:
        if value > notable:
            findings.append(Finding(message, value > severe))

    if (new["task"], list(new["inputs"])) != (live["task"], list(live["inputs"])):
        message = (
            f"The live model does {live['task']} on {' and '.join(live['inputs'])}, and this data is for "
            f"{new['task']} on {' and '.join(new['inputs'])}; its clients would break."
        )
        return [Finding(message, severe=True)]

    labels = [_by_key(profile["label_counts"]) for profile in (new, live)]
    for heading, profile, other in (("New classes", new, labels[1]), ("Vanished classes", live, labels[0])):
        if names := sorted(name for name in profile["label_counts"] if label_key(name) not in other):
            findings.append(Finding(f"{heading}: {', '.join(names)}."))
    served = {label_key(name): name for name in live["label_counts"]}
    for name in new["label_counts"]:
        if served.get(label_key(name), name) != name:
            message = (
                f"The class {served[label_key(name)]!r} is now mostly spelt {name!r}; clients would break."
            )
            findings.append(Finding(message, severe=True))
    keys = sorted({*labels[0], *labels[1]})
    moved = _moved_share(*([counts[key] for key in keys] for counts in labels))
    measure(
        moved, 0.1, 0.5, f"The mix of labels has changed: {moved:.0%} of the rows would have to move back."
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

    rows, before = new["data"]["rows"]["train"], live["data"]["rows"]["train"]
    measure(before / rows, 1.25, 5, f"There are {rows:,} training rows, down from {before:,}.")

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
        measure(
            moved, 0.1, 0.3, f"The vocabulary has changed: {moved:.0%} of the tokens would have to move back."
        )
    return findings


def _by_key(label_counts: Mapping[str, int]) -> collections.Counter[str]:
    return collections.Counter({label_key(name): count for name, count in label_counts.items()})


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
