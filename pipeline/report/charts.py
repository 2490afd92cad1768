"""The report's pictures, each as an SVG inside a data address."""

from __future__ import annotations

import base64
import collections
import io
import re
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.rcsetup import cycler
from matplotlib.ticker import MaxNLocator, PercentFormatter

from preprocessing.features import LENGTH_NAMES

type Record = Mapping[str, Any]

_OURS, _OTHER, _FAINT = "#1f63b5", "#d9822b", "#8a94a0"
_STYLE: Any = {
    # Labels stay text: the browser sets them in any script, and a dollar sign is no formula.
    "svg.fonttype": "none",
    "text.parse_math": False,
    "font.size": 11,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.prop_cycle": cycler(color=[_OURS, _OTHER, "#3d9467", "#9057b0", _FAINT, "#b5403a"]),
    "legend.frameon": False,
    "xtick.major.size": 0,
    "ytick.major.size": 0,
}
_WIDTH, _HEIGHT = 5.0, 3.2
# More classes than this cannot be read in one picture, so it shows those that matter most.
_MOST_CLASSES, _LABEL_CHARACTERS = 10, 26
_NOTHING = "(nothing)"


def draw(run: Record, details: Record, versions: Sequence[Record], live: Record | None) -> dict[str, str]:
    """By name, those for which there is something to show."""
    training = run.get("training", {})
    wanted: dict[str, tuple[Any, ...]] = {
        "confusion": (_confusion, details.get("confusion")),
        "values": (_values, details.get("values")),
        "ranks": (_ranks, details.get("ranks")),
        "calibration": (_calibration, details.get("calibration")),
        "coverage": (_coverage, details.get("coverage"), details.get("target_precision"), run.get("metrics")),
        "curves": (_curves, training.get("curves")),
        "lengths": (_lengths, run.get("tokens"), live and live["tokens"]),
        "labels": (
            _labels,
            live and live["label_counts"] and details.get("label_counts"),
            live and live["label_counts"],
        ),
        "seconds": (_seconds, run.get("seconds")),
        "history": (_history, versions if len(versions) > 1 else None),
    }
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about glyphs that only the browser needs
        return {name: _address(*arguments) for name, arguments in wanted.items() if arguments[1]}


def _address(picture: Callable[..., None], *data: Any) -> str:
    figure, file = Figure((_WIDTH, _HEIGHT)), io.BytesIO()
    # Fixed margins, since fitting them draws everything twice.
    picture(figure.add_axes((0.15, 0.17, 0.82, 0.79)), *data)
    figure.savefig(file, format="svg", metadata={"Creator": None, "Date": None})
    return f"data:image/svg+xml;base64,{base64.b64encode(file.getvalue()).decode()}"


def _short(label: str | None) -> str:
    """XML cannot hold control characters."""
    text = re.sub(
        r"[\s\x00-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]+", " ", _NOTHING if label is None else label
    )
    half = _LABEL_CHARACTERS // 2
    return text if len(text) <= _LABEL_CHARACTERS else f"{text[:half]}…{text[1 - half :]}"


def _named_rows(axes: Axes, names: Sequence[str], height: float = _HEIGHT) -> None:
    left = min(0.08 + 0.0165 * max(map(len, names)), 0.52)
    axes.figure.set_size_inches(_WIDTH, height)  # type: ignore[union-attr]
    axes.set_position((left, 0.55 / height, 0.97 - left, 1 - 0.6 / height))
    axes.set_yticks(range(len(names)), names, fontsize=10)
    axes.set_ylim(len(names) - 0.5, -0.5)


def _confusion(axes: Axes, counts: Sequence[Sequence[Any]]) -> None:
    """Both classes of the commonest mistakes, and then the largest classes."""
    by_interest = sorted(counts, key=lambda one: one[0] == one[1])
    names = list(dict.fromkeys(name for one in by_interest for name in one[:2]))[:_MOST_CLASSES]
    found = {(true, predicted): count for true, predicted, count in counts}
    table = np.array([[found.get((true, predicted), 0) for predicted in names] for true in names])
    wrong = table * ~np.eye(len(names), dtype=bool)
    shades = np.where(np.eye(len(names)), -0.25 * (table > 0), 0.6 * wrong / max(wrong.max(), 1))
    axes.pcolormesh(*[np.arange(len(names))] * 2, shades, cmap="RdBu_r", vmin=-1, vmax=1, edgecolors="white")
    for row, column in zip(*np.nonzero(table), strict=True):
        count = table[row, column]
        label = str(count) if count < 1000 else f"{count / 1000:.0f}k"
        axes.text(column, row, label, ha="center", va="center", fontsize=9)
    _named_rows(
        axes, [f"{_short(name)}  {number}" for number, name in enumerate(names, 1)], 1.2 + 0.27 * len(names)
    )
    axes.set_xticks(range(len(names)), map(str, range(1, len(names) + 1)), fontsize=10)
    axes.set_xlabel("predicted, by the rows' numbers")
    axes.spines[:].set_visible(False)


def _values(axes: Axes, points: Sequence[Sequence[float]]) -> None:
    true, predicted = np.transpose(points)
    axes.plot([true.min(), true.max()], [true.min(), true.max()], color=_FAINT, linestyle="--")
    axes.plot(true, predicted, ".", alpha=0.4, color=_OURS)
    axes.set(xlabel="label", ylabel="predicted")


def _ranks(axes: Axes, points: Sequence[Sequence[float]]) -> None:
    axes.plot(*np.transpose(points), marker=".")
    axes.set(xlabel="rank", ylabel="partners found")
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
    axes.yaxis.set_major_formatter(PercentFormatter(1, 0))


def _calibration(axes: Axes, bands: Sequence[Sequence[float]]) -> None:
    counts, claimed, found = np.transpose(bands)
    axes.plot([0, 1], [0, 1], color=_FAINT, linestyle="--")
    axes.scatter(claimed, found, 15 + 250 * np.sqrt(counts / counts.sum()), _OURS, alpha=0.7, clip_on=False)
    axes.set(xlabel="probability given", ylabel="share right", xlim=(0, 1.03), ylim=(0, 1.04))
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(PercentFormatter(1, 0))


def _coverage(axes: Axes, points: Sequence[Sequence[float]], target: float | None, metrics: Record) -> None:
    axes.plot(*np.transpose(points), marker="." * (len(points) < 30))
    if target:
        axes.axhline(target, color=_FAINT, linestyle="--", label="target")
        if metrics["coverage"]:
            axes.plot(metrics["coverage"], metrics["precision"], "o", color=_OTHER, label="the export")
        axes.legend()
    axes.set(xlabel="share of texts answered", ylabel="precision", xlim=(0, 1.03))
    axes.set_ylim(min(axes.get_ylim()[0], 0.95), 1.003)
    axes.xaxis.set_major_formatter(PercentFormatter(1, 0))
    axes.yaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
    axes.yaxis.set_major_formatter(PercentFormatter(1, 0))


def _curves(axes: Axes, attempts: Sequence[Record]) -> None:
    for attempt in attempts:
        last = attempt is attempts[-1]
        for name, color, marker in (("training", _OURS, ""), ("validation", _OTHER, "o")):
            points = np.reshape(attempt[name], (-1, 2)).T
            axes.plot(*points, color=color, marker=marker, alpha=1 if last else 0.25, label=name * last)
    axes.set(xlabel="epoch", ylabel="loss", ylim=(0, None))
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
    axes.legend()


def _beside_live(axes: Axes, names: Sequence[str], now: Any, before: Any, meaning: str) -> None:
    places = np.arange(len(names))
    if before is None:
        axes.barh(places, now, 0.7)
    else:
        axes.barh(places - 0.2, now, 0.4, label="this run")
        axes.barh(places + 0.2, before, 0.4, label="live model")
    _named_rows(axes, names)
    if before is not None:
        axes.set_ylim(top=-1.5)
        axes.legend(fontsize=9, ncols=2, loc="upper left", borderaxespad=0.1, columnspacing=1, handlelength=1)
    axes.set_xlabel(meaning)
    axes.xaxis.set_major_locator(MaxNLocator(4, steps=[1, 2, 5, 10]))
    axes.xaxis.set_major_formatter(PercentFormatter(1))


def _lengths(axes: Axes, tokens: Record, live: Record | None) -> None:
    now, before = (one and np.divide(one["length_counts"], one["rows"]) for one in (tokens, live))
    _beside_live(axes, LENGTH_NAMES, now, before, "share of training rows")


def _labels(axes: Axes, counts: Mapping[str, int], live: Mapping[str, int]) -> None:
    now, before = (
        collections.Counter({name: count / max(sum(one.values()), 1) for name, count in one.items()})
        for one in (counts, live)
    )
    names = sorted({*now, *before}, key=lambda name: (-abs(now[name] - before[name]), name))[:_MOST_CLASSES]
    shares = [[one[name] for name in names] for one in (now, before)]
    _beside_live(axes, list(map(_short, names)), shares[0], shares[1], "share of labels")


def _seconds(axes: Axes, seconds: Mapping[str, float]) -> None:
    axes.bar_label(axes.barh(range(len(seconds)), list(seconds.values()), 0.7), padding=3, fontsize=9)
    _named_rows(axes, list(seconds))
    axes.set_xlabel("seconds")
    axes.margins(x=0.18)


def _history(axes: Axes, versions: Sequence[Record]) -> None:
    overall = [one["gate"]["overall"] for one in versions]
    scores = np.array([one["score"] for one in overall])
    spread = np.abs(np.transpose([one["interval"] for one in overall]) - scores)
    axes.errorbar([one["version"] for one in versions], scores, spread, marker="o", capsize=3)
    axes.set_xlabel("version")
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
