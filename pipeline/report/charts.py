"""The report's charts, each drawn as an SVG and embedded in a data URL."""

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
from preprocessing.records import TokenStatistics
from registry.records import LearningCurves, Manifest, Report

type Points = Sequence[Sequence[float]]

_PRIMARY, _SECONDARY, _GREY = "#1f63b5", "#d9822b", "#8a94a0"
_STYLE: Any = {
    # Labels stay text, so that the browser can render any script. A dollar sign does not start a formula.
    "svg.fonttype": "none",
    "text.parse_math": False,
    "font.size": 11,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.prop_cycle": cycler(color=[_PRIMARY, _SECONDARY, "#3d9467", "#9057b0", _GREY, "#b5403a"]),
    "legend.frameon": False,
    "xtick.major.size": 0,
    "ytick.major.size": 0,
}
_WIDTH, _HEIGHT = 5.0, 3.2
# A chart with more classes would be unreadable, so only the most relevant are shown.
_MAX_CLASSES, _MAX_LABEL_CHARACTERS = 10, 26
_SPACE_OR_CONTROL = re.compile(r"[\s\x00-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]+")


def draw_charts(
    run: Report, details: Mapping[str, Any], versions: Sequence[Manifest], live: Manifest | None
) -> dict[str, str]:
    """Returns the data URL of each chart that has data to show, by name."""
    target, live_counts = details.get("target_precision"), live and live.label_counts
    charts: dict[str, tuple[Any, ...]] = {
        "confusion": (_plot_confusion, details.get("confusion")),
        "values": (_plot_predicted_vs_true, details.get("values")),
        "ranks": (_plot_recall_at_k, details.get("ranks")),
        "calibration": (_plot_calibration, details.get("calibration")),
        "coverage": (_plot_coverage, details.get("coverage"), target, run.metrics),
        "curves": (_plot_loss_curves, run.training and run.training.curves),
        "lengths": (_plot_lengths, run.tokens, live and live.tokens),
        "labels": (_plot_labels, live_counts and details.get("label_counts"), live_counts),
        "seconds": (_plot_step_times, run.seconds),
        "history": (_plot_history, versions if len(versions) > 1 else None),
    }
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # missing glyphs do not matter, since the browser renders the text
        return {name: _data_url(*arguments) for name, arguments in charts.items() if arguments[1]}


def _data_url(plot: Callable[..., None], *data: Any) -> str:
    figure, file = Figure((_WIDTH, _HEIGHT)), io.BytesIO()
    # The margins are fixed, because automatic layout draws everything twice.
    plot(figure.add_axes((0.15, 0.17, 0.82, 0.79)), *data)
    figure.savefig(file, format="svg", metadata={"Creator": None, "Date": None})
    return f"data:image/svg+xml;base64,{base64.b64encode(file.getvalue()).decode()}"


def _shorten(label: str | None) -> str:
    """Returns the label cut to fit, and without control characters, which XML does not allow."""
    text = _SPACE_OR_CONTROL.sub(" ", "(nothing)" if label is None else label)
    half = _MAX_LABEL_CHARACTERS // 2
    return text if len(text) <= _MAX_LABEL_CHARACTERS else f"{text[:half]}…{text[1 - half :]}"


def _set_y_labels(axes: Axes, names: Sequence[str], height: float = _HEIGHT) -> None:
    left = min(0.08 + 0.0165 * max(map(len, names)), 0.52)
    axes.figure.set_size_inches(_WIDTH, height)  # type: ignore[union-attr]
    axes.set_position((left, 0.55 / height, 0.97 - left, 1 - 0.6 / height))
    axes.set_yticks(range(len(names)), names, fontsize=10)
    axes.set_ylim(len(names) - 0.5, -0.5)


def _plot_confusion(axes: Axes, counts: Sequence[Sequence[Any]]) -> None:
    """Plots the classes involved in the most common errors, followed by the largest classes."""
    errors_first = sorted(counts, key=lambda cell: cell[0] == cell[1])
    names = list(dict.fromkeys(name for cell in errors_first for name in cell[:2]))[:_MAX_CLASSES]
    cell_counts = {(true, predicted): count for true, predicted, count in counts}
    matrix = np.array([[cell_counts.get((true, predicted), 0) for predicted in names] for true in names])
    errors = matrix * ~np.eye(len(names), dtype=bool)
    shades = np.where(np.eye(len(names)), -0.25 * (matrix > 0), 0.6 * errors / max(errors.max(), 1))
    axes.pcolormesh(*[np.arange(len(names))] * 2, shades, cmap="RdBu_r", vmin=-1, vmax=1, edgecolors="white")
    for row, column in zip(*np.nonzero(matrix), strict=True):
        count = matrix[row, column]
        label = str(count) if count < 1000 else f"{count / 1000:.0f}k"
        axes.text(column, row, label, ha="center", va="center", fontsize=9)
    numbered = [f"{_shorten(name)}  {number}" for number, name in enumerate(names, 1)]
    _set_y_labels(axes, numbered, height=1.2 + 0.27 * len(names))
    axes.set_xticks(range(len(names)), map(str, range(1, len(names) + 1)), fontsize=10)
    axes.set_xlabel("predicted class, numbered as the rows")
    axes.spines[:].set_visible(False)


def _plot_predicted_vs_true(axes: Axes, points: Points) -> None:
    true, predicted = np.transpose(points)
    axes.plot([true.min(), true.max()], [true.min(), true.max()], color=_GREY, linestyle="--")
    axes.plot(true, predicted, ".", alpha=0.4, color=_PRIMARY)
    axes.set(xlabel="label", ylabel="predicted")


def _plot_recall_at_k(axes: Axes, points: Points) -> None:
    axes.plot(*np.transpose(points), marker=".")
    axes.set(xlabel="k", ylabel="recall at k")
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
    axes.yaxis.set_major_formatter(PercentFormatter(1, 0))


def _plot_calibration(axes: Axes, bins: Points) -> None:
    counts, confidence, accuracy = np.transpose(bins)
    axes.plot([0, 1], [0, 1], color=_GREY, linestyle="--")
    sizes = 15 + 250 * np.sqrt(counts / counts.sum())
    axes.scatter(confidence, accuracy, sizes, _PRIMARY, alpha=0.7, clip_on=False)
    axes.set(xlabel="predicted probability", ylabel="accuracy", xlim=(0, 1.03), ylim=(0, 1.04))
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(PercentFormatter(1, 0))


def _plot_coverage(axes: Axes, points: Points, target: float | None, metrics: Mapping[str, float]) -> None:
    axes.plot(*np.transpose(points), marker="." if len(points) < 30 else "")
    if target:
        axes.axhline(target, color=_GREY, linestyle="--", label="target")
        if metrics["coverage"]:
            axes.plot(metrics["coverage"], metrics["precision"], "o", color=_SECONDARY, label="this model")
        axes.legend()
    axes.set(xlabel="coverage (texts not abstained on)", ylabel="precision", xlim=(0, 1.03))
    axes.set_ylim(min(axes.get_ylim()[0], 0.95), 1.003)
    axes.xaxis.set_major_formatter(PercentFormatter(1, 0))
    axes.yaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
    axes.yaxis.set_major_formatter(PercentFormatter(1, 0))


def _plot_loss_curves(axes: Axes, attempts: Sequence[LearningCurves]) -> None:
    for attempt in attempts:
        is_last = attempt is attempts[-1]
        for name, points, color, marker in (
            ("training", attempt.training, _PRIMARY, ""),
            ("validation", attempt.validation, _SECONDARY, "o"),
        ):
            style: dict[str, Any] = {"label": name} if is_last else {"alpha": 0.25}
            axes.plot(*np.reshape(points, (-1, 2)).T, color=color, marker=marker, **style)
    axes.set(xlabel="epoch", ylabel="loss", ylim=(0, None))
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
    axes.legend()


def _bars_against_live(axes: Axes, names: Sequence[str], current: Any, live: Any, axis_label: str) -> None:
    positions = np.arange(len(names))
    if live is None:
        axes.barh(positions, current, 0.7)
    else:
        axes.barh(positions - 0.2, current, 0.4, label="this run")
        axes.barh(positions + 0.2, live, 0.4, label="live model")
    _set_y_labels(axes, names)
    if live is not None:
        axes.set_ylim(top=-1.5)
        axes.legend(fontsize=9, ncols=2, loc="upper left", borderaxespad=0.1, columnspacing=1, handlelength=1)
    axes.set_xlabel(axis_label)
    axes.xaxis.set_major_locator(MaxNLocator(4, steps=[1, 2, 5, 10]))
    axes.xaxis.set_major_formatter(PercentFormatter(1))


def _plot_lengths(axes: Axes, tokens: TokenStatistics, live: TokenStatistics | None) -> None:
    current = np.divide(tokens.length_counts, tokens.rows)
    previous = live and np.divide(live.length_counts, live.rows)
    _bars_against_live(axes, LENGTH_NAMES, current, previous, "fraction of training rows")


def _plot_labels(axes: Axes, counts: Mapping[str, int], live: Mapping[str, int]) -> None:
    current, previous = (
        collections.Counter({name: count / max(sum(totals.values()), 1) for name, count in totals.items()})
        for totals in (counts, live)
    )
    by_change = sorted({*current, *previous}, key=lambda name: (-abs(current[name] - previous[name]), name))
    names = by_change[:_MAX_CLASSES]
    fractions = [[distribution[name] for name in names] for distribution in (current, previous)]
    _bars_against_live(axes, list(map(_shorten, names)), fractions[0], fractions[1], "fraction of labels")


def _plot_step_times(axes: Axes, seconds: Mapping[str, float]) -> None:
    axes.bar_label(axes.barh(range(len(seconds)), list(seconds.values()), 0.7), padding=3, fontsize=9)
    _set_y_labels(axes, list(seconds))
    axes.set_xlabel("seconds")
    axes.margins(x=0.18)


def _plot_history(axes: Axes, versions: Sequence[Manifest]) -> None:
    overall = [manifest.gate.overall for manifest in versions]
    scores = np.array([result.score for result in overall])
    spread = np.abs(np.transpose([result.interval for result in overall]) - scores)
    axes.errorbar([manifest.version for manifest in versions], scores, spread, marker="o", capsize=3)
    axes.set_xlabel("version")
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
