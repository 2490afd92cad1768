"""The seam between the pipeline and a kind of problem.

The head reads *units*: whole sequences, or the tokens that a task marks as wanted. Targets, outputs and
losses all go by unit.
"""

from __future__ import annotations

import abc
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np
import tensorflow as tf

from common.errors import InputError
from models.encoders.blocks import Dropout, Weights
from models.encoders.checkpoint import Checkpoint
from models.encoders.families import Architecture
from models.encoders.pooling import EncodeTokens
from models.settings import ModelSettings, TrainingSettings
from models.split import Split
from models.tasks.head import head_outputs, new_head
from models.tasks.serving_graph import Results, ServingGraph, Texts
from preprocessing.batching.packing import PackedBatch
from preprocessing.features import LABEL, TEXTS
from preprocessing.labels.base import LabelReader, Rename, Rows
from preprocessing.tokenization.sequences import Layout, Pieces
from preprocessing.tokenization.tokenizer import Tokenizer

# What a signature returns, as arrays with strings decoded. Rows are the first dimension.
type Predictions = Mapping[str, np.ndarray]
# Calls a signature of the model that is being judged.
type SignatureCaller = Callable[[Rows, str], Predictions]
type Metrics = dict[str, Any]


class PredictionRecord(NamedTuple):
    """One thing that a model said, or should have. A class is None where there is none on that side."""

    true: str | None
    predicted: str | None
    probability: float = 0.0


_OPTIONAL_SETTINGS = (
    "hidden_layers",
    "class_weights",
    "windows",
    "pairs",
    "next_sentence",
    "target_precision",
)


class Task(abc.ABC):
    """Built from the training split's label counts and a few options, which each manifest stores."""

    label_reader: ClassVar[LabelReader]
    # The metric that is the mean of `row_scores`, and the name of the model that ignores the text.
    primary_metric: str
    trivial_model: str
    # The row score that a must-pass example needs.
    pass_mark = 1.0
    # Which of the optional settings apply.
    settings: ClassVar[tuple[str, ...]] = ()
    # The kind of head to keep from a checkpoint that has one.
    pretrained_head: str | None = None

    # Whether a later model is unfairly helped on the rows that this one was trained on.
    learns_answers = True

    # Whether a linear head can give a second opinion on each row's label.
    doubts_labels = False

    # The kind of model that transformers calls this, as in AutoModelForMaskedLM.
    transformers_class = ""

    # Whether it validates as well with the encoder's lowest layers frozen.
    keeps_lowest_layers = False
    reads_whole_texts = False
    reads_pairs_together = False
    reads_pairs_apart = False
    scores_every_word = False
    chunk_tokens = 8192
    positive_class: str | None = None

    def __init__(self, label_counts: Mapping[str, int], options: Mapping[str, Any] | None = None) -> None:
        self.label_counts, self.options = dict(label_counts), dict(options or {})
        self.labels = sorted(label_counts)

    @classmethod
    def choose_options(cls, settings: ModelSettings, checkpoint: Checkpoint, texts: int) -> dict[str, Any]:
        given = {name: getattr(settings, name) for name in _OPTIONAL_SETTINGS if getattr(settings, name)}
        if odd := [name for name in given if name not in cls.settings]:
            raise InputError(f"{odd[0]}: this setting does not apply to the task {settings.task}.")
        return given

    @classmethod
    def of(
        cls,
        label_counts: Mapping[str, int],
        statistics: Mapping[str, Any],
        settings: ModelSettings,
        checkpoint: Checkpoint,
        texts: int,
    ) -> Task:
        """For a data set with `texts` text columns, and with the labelling's `statistics`."""
        return cls(label_counts, {**statistics, **cls.choose_options(settings, checkpoint, texts)})

    def pieces(self, tokenizer: Tokenizer, columns: Iterable[tf.Tensor]) -> list[Pieces]:
        """What Transform gives for this task, without its graph."""
        options = {"whole": self.reads_whole_texts, "offsets": self.label_reader.has_offsets}
        return [tokenizer.pieces(column, **options) for column in columns]

    def inputs(self, texts: int) -> Sequence[str]:
        """What `serving_default` takes."""
        return TEXTS[:texts]

    # Training

    @abc.abstractmethod
    def examples(self, layout: Layout, parts: Sequence[Pieces], labels: Sequence[str]) -> Split:
        """A split, from each text column's pieces and the stored labels."""

    @property
    def width(self) -> int:
        """The number of values that the head gives for each unit."""
        return len(self.labels)

    def features(self, pooling: str, batch: PackedBatch, encode_tokens: EncodeTokens) -> tf.Tensor:
        """A vector for each unit."""
        return encode_tokens(batch, output_positions=batch.output_positions)

    def new_head(self, size: Architecture, data: Split, settings: TrainingSettings) -> dict[str, np.ndarray]:
        return new_head(size.width, settings.hidden_layers, self.width, settings.seed)

    def outputs(
        self, size: Architecture, weights: Weights, features: tf.Tensor, dropout: Dropout | None
    ) -> tf.Tensor:
        return head_outputs(weights, features, dropout)

    @abc.abstractmethod
    def losses(self, outputs: tf.Tensor, targets: tf.Tensor) -> tf.Tensor:
        """One loss for each unit. Filler units, whose targets are zero, must not affect the others."""

    def weights(self, targets: np.ndarray) -> np.ndarray:
        """How much each unit's loss counts."""
        return np.ones(len(targets), np.float32)

    def condense(self, outputs: tf.Tensor, targets: np.ndarray) -> np.ndarray:
        """What `validate` needs of some units' outputs."""
        return outputs.numpy()

    @abc.abstractmethod
    def validate(self, outputs: np.ndarray, targets: np.ndarray) -> Metrics:
        """Validation figures: `loss`, which picks the checkpoint, the headline, and what `serve` needs."""

    def describe(self, figures: Metrics) -> str:
        return f"{self.primary_metric.replace('_', ' ')} {figures[self.primary_metric]:.1%}"

    def collapse(self, outputs: np.ndarray, targets: np.ndarray) -> str | None:
        """Says how a model has stopped depending on its input, if it has."""
        constant = len(outputs) > 10 and outputs.std(axis=0).max() < 1e-3
        return "it gives every text the same answer" if constant else None

    def fit_thresholds(self, outputs: np.ndarray, targets: np.ndarray, figures: Metrics) -> Metrics:
        """More that `serve` needs, from the chosen model's validation outputs."""
        return {}

    # Serving

    @abc.abstractmethod
    def serve(self, model: ServingGraph, texts: Texts) -> Results:
        """The outputs of `serving_default`. Ragged ones are filled up with zeros or empty strings."""

    def scaling(self, validation: Mapping[str, Any]) -> tuple[float, float]:
        """The factor and shift that turn the head's outputs into calibrated logits or the label's units."""
        return 1 / validation.get("temperature", 1.0), 0.0

    def transformers_config(self, validation: Metrics) -> dict[str, Any]:
        """What an export's config.json says of the outputs. Raises InputError if they have no counterpart."""
        return {}

    def more_signatures(self, model: ServingGraph) -> dict[str, Callable[[Texts], Results]]:
        return {}

    @abc.abstractmethod
    def answers(self, predictions: Predictions) -> list[dict[str, Any]]:
        """One JSON object for each row, for a person to read."""

    def columns(self, predictions: Predictions) -> dict[str, list[Any]]:
        """The columns that bulk scoring adds to a table."""
        answers = self.answers(predictions)
        return {
            f"predicted_{key}": [one[key] for one in answers] for key in answers[0] if key != "probabilities"
        }

    def support(self, predictions: Predictions) -> np.ndarray:
        """How strongly each row's outputs back the answer of the first row."""
        raise InputError("--explain works for classification, multilabel and regression.")

    def importance(self, weight: float) -> float:
        """What a word is ranked by, given the support that it lends."""
        return weight

    # Judging

    def predict(self, ask: SignatureCaller, rows: Rows) -> Predictions:
        return ask({name: rows[name] for name in TEXTS if name in rows}, "serving_default")

    @abc.abstractmethod
    def row_scores(self, predictions: Predictions, rows: Rows) -> np.ndarray:
        """From 0 to 1 for each row, for predictions by any model, whatever labels it was trained on."""

    def row_weights(self, rows: Rows) -> np.ndarray:
        """How much each row counts against the trivial model."""
        return np.ones(len(rows[LABEL]))

    def difficulty(self, rows: int) -> float:
        """Grows with whatever makes scores fall while the model stays as good, on this many rows."""
        return 1.0

    def with_classes(self, predictions: Predictions, rename: Rename) -> Predictions:
        """Returns the predictions of the same model with its classes renamed, merged or removed."""
        return predictions

    def with_positive_class(self, name: str | None) -> Task:
        """Returns the task with the class that `f1` describes set, unless `name` is None."""
        if name is not None:
            raise InputError("positive_class: this setting applies only to the task classification.")
        return self

    @abc.abstractmethod
    def metric_names(self) -> list[str]:
        """Returns the keys of `metrics`."""

    def how_to_get_metric(self, name: str) -> str:
        """Returns a sentence on the setting that would add a metric, or the empty string."""
        return ""

    @abc.abstractmethod
    def trivial_scores(self, predictions: Predictions, rows: Rows) -> np.ndarray:
        """`row_scores` of the best model that ignores the text."""

    @abc.abstractmethod
    def metrics(self, predictions: Predictions, rows: Rows) -> dict[str, float]:
        """The figures reported for the test split."""

    # Reporting

    def bounds(self, metric: str) -> tuple[float, float]:
        """The values that a metric can take."""
        return 0.0, 1.0

    def format_prediction(self, predictions: Predictions, rows: Rows) -> list[str]:
        """Each row's answer in a few words, or nothing if the task's answers are not of that kind."""
        return []

    def format_label(self, rows: Rows) -> list[str]:
        """Each row's label in the same form."""
        return list(rows[LABEL])

    def confidence(self, predictions: Predictions, rows: Rows) -> np.ndarray:
        """What mistakes are ranked by."""
        return 1 - self.row_scores(predictions, rows)

    def prediction_records(self, predictions: Predictions, rows: Rows) -> list[PredictionRecord]:
        """They give the classes' figures, the confusions and the calibration."""
        return []

    def report_charts(self, predictions: Predictions, rows: Rows) -> dict[str, Any]:
        """The data of pictures that suit this task alone."""
        return {}


def numbered(labels: Sequence[str]) -> dict[str, Any]:
    return {"id2label": dict(enumerate(labels)), "label2id": {name: n for n, name in enumerate(labels)}}


def balance_empty_rows(empty: np.ndarray) -> np.ndarray:
    """Row weights. Where most rows have nothing to find, finding nothing would beat a useful model."""
    share = empty.mean()
    return np.where(empty, 1 - share, share) if 0.5 < share < 1 else np.ones(len(empty))


def rounded(values: np.ndarray) -> Any:
    return values.astype(np.float64).round(6).tolist()


def f1(hits: Any, predicted: Any, true: Any) -> Any:
    """From counts. With nothing to find and nothing found, it is perfect."""
    total = np.add(predicted, true)
    return np.where(total > 0, 2 * np.asarray(hits) / np.where(total > 0, total, 1), 1.0)
