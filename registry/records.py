"""The JSON that steps hand to each other and that an output folder stores: profile, manifest and decision.

Every field name is a stored key. A key that is added later needs a default, since older files must open too.
"""

import contextlib
from collections.abc import Mapping
from typing import Any, Literal, Self

import pydantic
from pydantic import Field

from common import integrity
from common.storage import StoragePath
from preprocessing.features import KEY, TEXT_COLUMNS
from preprocessing.label_names import label_key

FORMAT_VERSION = 1

# The cells of a confusion matrix as (label, prediction, count), largest first. None means "no class".
type Confusions = list[tuple[str | None, str | None, int]]


class Record(pydantic.BaseModel, extra="allow"):
    """A JSON object that is written back as it was read: unknown keys are kept, and no default is added."""

    @classmethod
    def parse(cls, stored: Mapping[str, Any], path: StoragePath) -> Self:
        try:
            return cls.model_validate(stored)
        except pydantic.ValidationError:
            raise integrity.wrong_shape(path) from None

    @classmethod
    def read(cls, path: StoragePath) -> Self:
        return cls.parse(integrity.read_json(path), path)

    @classmethod
    def read_or_none(cls, path: StoragePath) -> Self | None:
        with contextlib.suppress(integrity.DamagedFile):
            return cls.read(path)
        return None

    def to_json(self, *excluded: str) -> dict[str, Any]:
        return self.model_dump(exclude_unset=True, exclude=set(excluded))


class DataColumns(Record):
    text: list[str]
    label: str | list[str] | None
    group: str | None


class DataFile(Record):
    path: str
    role: str
    digest: str
    dialect: str
    rows: int  # including skipped rows


class DataSummary(Record):
    """The stored part of an `IngestionReport`. Releases up to 0.3 lack the fields that have a default."""

    rows: dict[str, int]  # the numbers that were "read" and "skipped", and the number in each split
    labels: dict[str, int]  # the size of each class over all splits
    columns: DataColumns
    files: list[DataFile]
    digest: str
    notes: list[str]
    distinct_training_texts: int = 0
    training_bytes: int = 0
    # The name of the hash that split the rows. Another hash would test the model on its training rows.
    split_by: str = KEY
    giveaway: str | None = None  # a message about label leakage, if there is any

    @property
    def text_features(self) -> tuple[str, ...]:
        """The pipeline's names for the text columns."""
        return TEXT_COLUMNS[: len(self.columns.text)]


class TokenStatistics(Record):
    """A stored `TokenProfile`, which describes the fields."""

    rows: int
    max_length: int
    median_length: int
    truncated_share: float
    unknown_share: float
    unreadable_share: float
    length_counts: list[int]
    vocabulary_counts: list[int]


class ModelSource(Record):
    name: str  # a Hugging Face id, a folder or an address in a bucket
    digest: str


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


def _old_positive_class(fields: dict[str, Any]) -> str | None:
    """Returns the positive class that releases up to 0.3 used but did not store."""
    is_binary = fields["task"] == "classification" and len(fields["labels"]) == 2
    return str(max(fields["labels"], key=label_key)) if is_binary else None


class Manifest(Evaluation, CandidateManifest):
    """Describes a version in the serving folder. `ServingFolder` sets the last four fields."""

    positive_class: str | None = Field(default_factory=_old_positive_class)
    settings: dict[str, Any]  # the result of `Settings.recorded`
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
