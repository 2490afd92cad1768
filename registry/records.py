"""The records that describe a model and a run: the profile, the manifest and the decision."""

# ruff: noqa: RUF012 - pydantic copies mutable defaults, but ruff cannot see that `Record` is its model

from typing import Any, Literal

from pydantic import Field

from common.record import Record
from preprocessing.label_names import label_key
from preprocessing.records import DataSummary, TokenStatistics

FORMAT_VERSION = 1

# The cells of a confusion matrix as (label, prediction, count), largest first. None means "no class".
type Confusions = list[tuple[str | None, str | None, int]]


class ModelSource(Record):
    name: str  # a Hugging Face id, a folder or an address in a bucket
    digest: str
    revision: str | None = None  # its commit on the Hugging Face Hub; None up to release 0.3
    reason: str | None = None  # why a preset chose it


class JobProfile(Record):
    """The facts about a job that are fixed before training. The Profile step writes them."""

    task: str
    task_options: dict[str, Any] = {}
    inputs: list[str]  # the names of the model's text inputs
    label_counts: dict[str, int]  # the size of each class in the training split
    encoder: ModelSource
    layers: int = 0  # the number of encoder layers in use; release 0.1 used all, and stored no number
    teacher: ModelSource | Literal[""] | None = None
    tokens: TokenStatistics
    data: DataSummary


class LearningCurves(Record):
    """The losses during one attempt at fine-tuning, as (epoch, loss) points."""

    name: str
    training: list[tuple[float, float]]
    validation: list[tuple[int, float]]


class Exit(Record):
    layers: int  # how many layers come before it
    share: float  # of the validation texts that it answers


class EarlyExit(Record):
    threshold: float  # the confidence from which an exit answers
    exits: list[Exit]
    # The results on the validation split.
    rows: int
    mean_layers: float
    changed: int  # how many answers differ from those of all layers


class TrainingSummary(Record):
    hardware: str
    resumed_from_step: int
    kept: str  # describes the checkpoint that was exported
    validation: dict[str, Any]  # that checkpoint's loss, scores, calibration and thresholds
    validation_before_fine_tuning: dict[str, Any] = {}
    epochs: int
    learning_rate: float | None
    collapses: list[str]  # a message for each attempt that collapsed
    examples_per_second: float
    second_opinion_seconds: float | None = None  # the time taken by the out-of-fold predictions
    curves: list[LearningCurves] = []
    seconds: float | None = None
    pooling: str | None = None  # None up to release 0.3
    early_exit: EarlyExit | None = None
    warm_started_from: int | None  # a version number


class CandidateManifest(JobProfile):
    """Describes a model that has been trained but not evaluated. The Trainer step writes it."""

    format_version: int
    model_id: str  # a hash of `recipe` and of the model that a warm start began from
    recipe: str  # a hash of everything that determines the weights of a cold start
    material: str  # a hash of the training rows, in any order, and the settings
    labels: list[str]  # in the order of the model's outputs
    training: TrainingSummary


class PairedScores(Record):
    """A stored `PairedComparison`, with the 95% intervals of its score and of its change."""

    rows: int
    score: float
    reference: float
    disagreement: float
    interval: tuple[float, float]
    change_interval: tuple[float, float]

    @property
    def change(self) -> float:
        return self.score - self.reference


class SliceScores(PairedScores):
    by: str  # the kind of slice, such as "class"
    value: str


class SliceResults(Record):
    reference: str  # describes the model that the scores are compared with
    slices: list[SliceScores]


class Verdict(Record):
    """What the gate's rules decide."""

    faults: list[str]  # the messages of the rules that failed
    merits: list[str]  # the messages of the rules that passed
    shortfall: float  # how far this model scores below the best version before it


class GateResult(SliceResults, Verdict):
    forced: bool
    notes: list[str]  # the data gate's findings and other remarks
    live_version: int | None
    overall: PairedScores
    against_live: PairedScores | None = None  # restricted to the classes that both models know


class Evaluation(Record):
    """A model's results on the test split, and the gate's verdict. The Evaluator step writes them."""

    gate: GateResult
    metrics: dict[str, float]
    positive_class: str | None  # the class that `f1` describes
    confusions: Confusions | None = None  # None up to release 0.3


class OnnxRuntimeMatch(Record):
    """How the ONNX model that is stored with a version compares with its SavedModel, on test rows."""

    precision: Literal["int8", "float32"]
    rows: int
    score_change: float  # in the mean of the row scores that the gate uses


def _old_positive_class(fields: dict[str, Any]) -> str | None:
    """Returns the positive class that releases up to 0.3 used but did not store."""
    is_binary = fields["task"] == "classification" and len(fields["labels"]) == 2
    return str(max(fields["labels"], key=label_key)) if is_binary else None


class Manifest(Evaluation, CandidateManifest):
    """Describes a version in the serving folder. `ServingFolder` sets the last four fields."""

    positive_class: str | None = Field(default_factory=_old_positive_class)
    settings: dict[str, Any]  # the result of `Settings.recorded`
    onnx: OnnxRuntimeMatch | None = None
    withdrawn: dict[str, str]  # the `material` of each `model_id` that has been rolled back
    restored_from: int | None = None  # the version that a rollback copied
    version: int = 0
    pushed: str = ""  # the time in UTC, in ISO format
    files: dict[str, str | None] = {}  # the checksums of the other files; empty up to release 0.3


class Report(Record):
    """What a report page shows. It has no results if the data gate stopped the run."""

    status: str
    reasons: list[str]
    run: str
    rows: dict[str, int] = {}
    metrics: dict[str, float] = {}
    positive_class: str | None = None
    gate: SliceResults | None = None
    training: TrainingSummary | None = None
    data: DataSummary | None = None
    tokens: TokenStatistics | None = None
    seconds: dict[str, float] = {}  # the time of each step


class Decision(Report):
    """The outcome of a run. It is stored in decision.json, and with `seconds` in the run's report.json."""

    status: Literal["pushed", "unchanged", "rejected"]
    digest: str  # a hash of everything that decided the outcome
    settings: dict[str, Any] = {}
    gate: GateResult | None = None
