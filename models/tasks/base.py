"""The interface of a task, and of its three parts: the training objective, the serving head and the metrics.

Targets, head outputs and losses have one row for each *output position*. That is a whole sequence in tasks
such as classification, and each token that the task selects in tagging, question answering and MLM.
"""

import abc
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
import tensorflow as tf

from common.errors import InputError
from models.early_exit.cascade import ConfidenceOps
from models.encoders.architecture import Architecture
from models.encoders.blocks import Dropout, Weights
from models.encoders.checkpoint import Checkpoint
from models.encoders.operations import Layers
from models.encoders.pooling import EncodeTokens
from models.inference.decoders import Decoder, Predictions
from models.metric_specs import MetricSpec
from models.settings import ModelSettings, TrainingSettings
from models.split import Split
from models.tasks.head import HEAD_SCOPE, HeadWeights, head_outputs, new_head
from models.tasks.label_noise import Likelihoods
from models.tasks.serving_graph import Results, ServingGraph, Texts
from models.tasks.trained_head import TrainedHead
from preprocessing.batching.packing import PackedBatch
from preprocessing.features import LABEL, TEXT_COLUMNS
from preprocessing.labels.base import LabelReader, Rename, Rows
from preprocessing.records import SpanStatistics
from preprocessing.tokenization.sequences import Layout, TokenizedTexts
from preprocessing.tokenization.subwords import AS_PRETRAINED
from preprocessing.tokenization.tokenizer import Tokenizer

# Calls the named signature of the model that is being evaluated.
type SignatureCaller = Callable[[Rows, str], Predictions]
type Metrics = dict[str, Any]
# The settings and label statistics that a task is built from, stored as `task_options`.
type Options = dict[str, Any]

_TASK_SETTINGS = ("hidden_layers", "class_weights", "windows", "pairs", "next_sentence", "target_precision")
# Tokenizing takes 200 bytes of memory for each character, so a longer text goes to `predict_long_text`.
LONG_TEXT_CHARACTERS = 200_000


class PredictionRecord(NamedTuple):
    """A true class and its prediction. A false positive may have no `true`, and a miss no `predicted`."""

    true: str | None
    predicted: str | None
    probability: float = 0.0


class Objective(abc.ABC):
    """The part of a task that training uses: its examples, the head's layers, the loss and validation."""

    uses_windows = False  # a long text is split into windows instead of being truncated
    subword_options = AS_PRETRAINED  # how words are split into tokens
    is_cross_encoder = False  # a pair is one sequence, as in a cross-encoder
    is_bi_encoder = False  # each text of a pair is encoded separately, as in a bi-encoder
    pretrained_head: str | None = None  # the kind of head to load from a checkpoint that has one
    can_freeze_lowest_layers = False  # whether it validates as well with the encoder's lowest layers frozen
    gains_from_restarts = False  # whether a short schedule validates better if it is run again
    outputs_vocabulary_logits = False  # whether the head has a logit for every token of the vocabulary
    validation_score: str  # the key of `validate` that tuning must not lower
    validation_format: str  # shows the main result of `validate` in the log

    def __init__(self, label_counts: Mapping[str, int], options: Mapping[str, Any], scope: str) -> None:
        self.labels, self.options = sorted(label_counts), options
        self.scope = scope  # the prefix of the names of the head's weights
        self.trained_head = TrainedHead.from_options(options)
        self.head_activation = self.trained_head.activation if self.trained_head else "gelu"

    @abc.abstractmethod
    def examples(self, layout: Layout, columns: Sequence[TokenizedTexts], labels: Sequence[str]) -> Split:
        """Returns the sequences and targets of a split, given its tokenized columns and stored labels."""

    def targets(self, labels: Sequence[str]) -> np.ndarray:
        """Returns one target for each stored label. Only a task with `has_tfidf_baseline` needs this."""
        raise NotImplementedError

    @property
    def width(self) -> int:
        """The number of values that the head produces at each output position."""
        return len(self.labels)

    def features(self, pooling: str, batch: PackedBatch, encode_tokens: EncodeTokens) -> tf.Tensor:
        """Returns the head's input, a vector for each output position."""
        return encode_tokens(batch, output_positions=batch.output_positions)

    def embedding_width(self, architecture: Architecture) -> int:
        return architecture.width

    def project[Tensor](self, ops: Layers[Tensor], pooled: Tensor) -> Tensor:
        """Returns the embeddings of texts, not yet normalized, given their pooled vectors."""
        return pooled

    def new_head(self, architecture: Architecture, train: Split, settings: TrainingSettings) -> HeadWeights:
        return new_head(architecture.width, settings.hidden_layers, self.width, settings.seed, self.scope)

    def outputs(
        self, architecture: Architecture, weights: Weights, features: tf.Tensor, dropout: Dropout | None
    ) -> tf.Tensor:
        return head_outputs(weights, features, dropout, self.scope, self.head_activation)

    @abc.abstractmethod
    def losses(self, outputs: tf.Tensor, targets: tf.Tensor) -> tf.Tensor:
        """Returns the loss at each output position. Padding has zero targets and must not affect the rest."""

    def loss_weights(self, targets: np.ndarray) -> np.ndarray:
        """Returns the weight of each output position in the loss."""
        return np.ones(len(targets), np.float32)

    def reduce_outputs(self, outputs: tf.Tensor, targets: np.ndarray) -> np.ndarray:
        """Returns a batch's outputs reduced to what `validate` needs, which saves memory."""
        return np.asarray(outputs.numpy())

    @abc.abstractmethod
    def validate(self, outputs: np.ndarray, targets: np.ndarray) -> Metrics:
        """Returns `loss`, which selects the checkpoint, other metrics, and the values that `serve` needs."""

    def describe_validation(self, validation: Metrics) -> str:
        return self.validation_format.format_map(validation)

    def detect_collapse(self, outputs: np.ndarray, targets: np.ndarray) -> str | None:
        """Returns the symptom if the model's outputs no longer depend on its input, or else None."""
        is_constant = len(outputs) > 10 and outputs.std(axis=0).max() < 1e-3
        return "it makes the same prediction for every text" if is_constant else None

    def fit_thresholds(self, outputs: np.ndarray, targets: np.ndarray, validation: Metrics) -> Metrics:
        """Returns further values that `serve` needs, fitted on the final model's validation outputs."""
        return {}

    def teacher_mismatch(self, teacher: Self) -> str | None:
        """Returns why the outputs of a teacher with the same task and labels mean something else, or None."""
        return None

    def label_likelihoods(self, outputs: np.ndarray, targets: np.ndarray) -> Likelihoods:
        """Returns the input of `probability_wrong`. Only a task with `finds_suspect_labels` needs this."""
        raise NotImplementedError


class ServingHead(Decoder):
    """The part of a task that turns the trained head's outputs into the predictions that a user gets."""

    chunk_tokens = 8192  # the most tokens that the exported encoder processes at once
    transformers_class = ""  # the suffix of the model's class in transformers, such as ForMaskedLM
    answer_output = ""  # the output that early exit must leave unchanged, if the task has `exit_confidence`
    # However easy the validation texts are, an unfamiliar text needs this confidence to take an exit.
    min_exit_confidence = 0.0

    def __init__(self, objective: Objective) -> None:
        super().__init__(objective.labels, objective.options)
        self.objective = objective

    def inputs(self, text_columns: int) -> Sequence[str]:
        """Returns the input names of `serving_default`."""
        return TEXT_COLUMNS[:text_columns]

    @abc.abstractmethod
    def serve(self, graph: ServingGraph, texts: Texts) -> Results:
        """Returns the outputs of `serving_default`. The export pads ragged ones with 0 or empty strings."""

    def predictions(self, outputs: np.ndarray, validation: Metrics) -> Predictions:
        """Returns what `serve` would make of these outputs. Suspect labels and the baseline need this."""
        raise NotImplementedError

    def exit_confidence(self, ops: ConfidenceOps, logits: Any, validation: Mapping[str, Any]) -> Any:
        """Returns a number for each row that rises as its calibrated logits leave less doubt."""
        raise NotImplementedError

    def predict_long_text(self, predict: Callable[[Rows], Predictions], row: Rows) -> Predictions:
        """Returns the predictions for one very long row. A task may call `predict` on parts of it."""
        return predict(row)

    def extra_signatures(self, graph: ServingGraph) -> dict[str, Callable[[Texts], Results]]:
        return {}

    def output_labels(self) -> Sequence[str]:
        """Returns the class or tag of each output, if the outputs have such names."""
        return ()

    def transformers_config(self, validation: Metrics) -> dict[str, Any]:
        """Returns the config.json entries on the outputs. Raises InputError if transformers has no match."""
        return {}

    def check_transformers_class(self) -> None:
        """Raises InputError if `transformers_class` would misread the outputs. ONNX has no such limit."""
        return


class TaskMetrics(abc.ABC):
    """The part of a task that scores an exported model's predictions, for the gate and the report."""

    specs: Mapping[str, MetricSpec]  # the task's entry in METRIC_SPECS
    primary_metric: str  # the name of the mean of `row_scores`
    trivial_model: str  # how messages name the best model that ignores the text
    passing_score = 1.0  # the row score from which a prediction counts as correct, as for must-pass examples
    positive_class: str | None = None

    def __init__(self, label_counts: Mapping[str, int], options: Mapping[str, Any]) -> None:
        self.options = options

    def predict(self, call_signature: SignatureCaller, rows: Rows) -> Predictions:
        """Returns the predictions that the methods below take."""
        return call_signature({name: rows[name] for name in TEXT_COLUMNS if name in rows}, "serving_default")

    @abc.abstractmethod
    def row_scores(self, predictions: Predictions, rows: Rows) -> np.ndarray:
        """Returns a score from 0 to 1 for each row. The model may have been trained on other labels."""

    def contradicts_label(self, predictions: Predictions, rows: Rows, validation: Metrics) -> np.ndarray:
        """Returns whether each prediction is far enough from its label to make the label suspect."""
        return self.row_scores(predictions, rows) < self.passing_score

    def answered_rows(self, predictions: Predictions) -> np.ndarray:
        """Returns the indices of the rows that `target_precision` applies to, or none without a target."""
        return np.zeros(0, int)

    @abc.abstractmethod
    def trivial_scores(self, predictions: Predictions, rows: Rows) -> np.ndarray:
        """Returns the `row_scores` of the best model that ignores the text."""

    def row_weights(self, rows: Rows) -> np.ndarray:
        """Returns the weight of each row in the comparison with the trivial model."""
        return np.ones(len(rows[LABEL]))

    def difficulty(self, row_count: int) -> float:
        """Returns a number that rises when an equally good model would score lower on `row_count` rows."""
        return 1.0

    def with_classes(self, predictions: Predictions, rename: Rename) -> Predictions:
        """Returns the predictions of the same model with its classes renamed, merged or removed."""
        return predictions

    @abc.abstractmethod
    def compute(self, predictions: Predictions, rows: Rows) -> dict[str, float]:
        """Returns the metrics that are reported for the test split."""

    def metric_names(self) -> list[str]:
        """Returns the keys of `compute`."""
        return [name for name, spec in self.specs.items() if not spec.option or self.options.get(spec.option)]

    def how_to_get_metric(self, name: str) -> str:
        """Returns a sentence on the setting that would add a metric, or the empty string."""
        return self.specs[name].hint.format(name) if name in self.specs else ""

    def metric_bounds(self, name: str) -> tuple[float, float]:
        return self.specs[name].bounds

    def format_prediction(self, predictions: Predictions, rows: Rows) -> list[str]:
        """Returns each row's prediction as short text, or an empty list if the task has no such form."""
        return []

    def format_label(self, rows: Rows) -> list[str]:
        """Returns each row's label in the form of `format_prediction`."""
        return list(rows[LABEL])

    def confidence(self, predictions: Predictions, rows: Rows) -> np.ndarray:
        """Returns the value by which the report ranks mistakes, highest first."""
        return np.asarray(1 - self.row_scores(predictions, rows))

    def prediction_records(self, predictions: Predictions, rows: Rows) -> list[PredictionRecord]:
        """Returns the records behind the per-class metrics, confusion matrix and calibration chart."""
        return []

    def report_charts(self, predictions: Predictions, rows: Rows) -> dict[str, Any]:
        """Returns the data of the charts that only this task has."""
        return {}


class Task:
    """A kind of problem, built from the label counts and the options that each manifest stores.

    A name lets several tasks share an encoder. The task "intent" has weights such as head/intent/output/bias,
    and the export gives it outputs such as intent_label.
    """

    label_reader: ClassVar[LabelReader]
    parts: ClassVar[tuple[type[Objective], type[ServingHead], type[TaskMetrics]]]
    supported_settings: tuple[str, ...] = ()  # those of `_TASK_SETTINGS` that apply
    memorizes_labels = True  # whether a model that starts from this one has an edge on its training rows
    finds_suspect_labels = False  # whether a linear head's out-of-fold predictions can find wrong labels
    has_tfidf_baseline = False  # whether a linear model on word counts can stand in for the encoder

    def __init__(
        self, label_counts: Mapping[str, int], options: Mapping[str, Any] | None = None, name: str = ""
    ) -> None:
        self.label_counts, self.options, self.name = dict(label_counts), dict(options or {}), name
        objective_class, head_class, metrics_class = self.parts
        scope = f"{HEAD_SCOPE}/{name}" if name else HEAD_SCOPE
        self.objective = objective = objective_class(self.label_counts, self.options, scope)
        self.head, self.metrics = head_class(objective), metrics_class(self.label_counts, self.options)
        self.labels, self.uses_windows = objective.labels, objective.uses_windows
        self.is_cross_encoder, self.is_bi_encoder = objective.is_cross_encoder, objective.is_bi_encoder

    @classmethod
    def choose_options(cls, settings: ModelSettings, checkpoint: Checkpoint, text_columns: int) -> Options:
        """Returns the task's options. Raises InputError for a setting that does not apply to it."""
        options = {name: getattr(settings, name) for name in _TASK_SETTINGS if getattr(settings, name)}
        if unsupported := [name for name in options if name not in cls.supported_settings]:
            raise InputError(f"{unsupported[0]}: this setting does not apply to the task {settings.task}.")
        return options

    @classmethod
    def of(
        cls,
        label_counts: Mapping[str, int],
        statistics: Mapping[str, Any],
        settings: ModelSettings,
        checkpoint: Checkpoint,
        text_columns: int,
    ) -> Self:
        """Returns the task for a data set. The label reader's `statistics` become part of its options."""
        task = cls(label_counts, {**statistics, **cls.choose_options(settings, checkpoint, text_columns)})
        if labels := task.head.output_labels():
            head = TrainedHead.matching(checkpoint, task.head.transformers_class, labels, settings)
            return cls(label_counts, task.options | head.to_options()) if head else task
        return task

    def pooling(self, setting: str | None, checkpoint: Checkpoint) -> str:
        """Returns the pooling that the user set, or else the one that the checkpoint was trained with."""
        return setting or ("cls" if self.objective.trained_head else checkpoint.sentence_modules.pooling)

    def fitted_to(
        self, sample: Rows, tokenizer: Tokenizer, teacher: "Task | None"
    ) -> tuple[Self, SpanStatistics | None]:
        """Returns the task with the options that depend on how the sampled training rows are tokenized.

        A task that returns spans also says how many of the labelled ones it can match.
        """
        return self, None

    def tokenize(self, tokenizer: Tokenizer, columns: Iterable[tf.Tensor]) -> list[TokenizedTexts]:
        """Returns each text column tokenized as Transform does it for this task, without its graph."""
        offsets, options = self.label_reader.has_offsets, self.objective.subword_options
        return [
            tokenizer.tokenize(column, unlimited=self.uses_windows, offsets=offsets, options=options)
            for column in columns
        ]

    def with_positive_class(self, name: str | None) -> Self:
        """Returns the task with `name` as the class that `f1` describes. None selects the default."""
        if name is not None:
            raise InputError("positive_class: this setting applies only to the task classification.")
        return self


def label_id_maps(labels: Sequence[str]) -> dict[str, Any]:
    return {"id2label": dict(enumerate(labels)), "label2id": {name: i for i, name in enumerate(labels)}}


def balance_empty_rows(is_empty: np.ndarray) -> np.ndarray:
    """Returns row weights that keep predicting nothing from beating a useful model on mostly empty labels."""
    fraction = is_empty.mean()
    return np.where(is_empty, 1 - fraction, fraction) if 0.5 < fraction < 1 else np.ones(len(is_empty))


def f1(true_positives: Any, predicted: Any, true: Any) -> Any:
    """Returns F1 from counts, or arrays of counts. It is 1 where nothing is true and nothing is predicted."""
    total = np.add(predicted, true)
    return np.where(total > 0, 2 * np.asarray(true_positives) / np.where(total > 0, total, 1), 1.0)
