"""Fits the exits to a trained model, and chooses their threshold on the validation split."""

import dataclasses
import math
from collections.abc import Mapping, Sequence

import numpy as np
import tensorflow as tf

from common.progress import log, progress
from models.early_exit.cascade import exit_scope
from models.early_exit.tensorflow_stage import ExitOps, TensorFlowStage
from models.split import Split
from models.tasks.base import Objective
from models.tasks.calibration import count_informative_rows
from models.tasks.head import HeadWeights, standardizing_weights
from models.training.backbones import EncoderBackbone
from models.training.linear_fit import LinearFit
from models.training.loop import Candidate
from preprocessing.batching.packing import PackedBatch, TokenRows, batch_signature
from registry.records import EarlyExit, Exit

# Exits follow the embeddings and each third of the layers. More would save too little to pay for themselves.
_STAGES = 3
# The expected share of new texts whose answer differs from the full model's.
_MAX_CHANGED = 0.005
_MIN_VALIDATION_ROWS = 400
_MAX_TRAINING_TOKENS, _BATCH_TOKENS = 150_000, 1024
# An exit must answer this share of the texts, and all of them together must skip this share of the layers.
_MIN_EXIT_SHARE, _MIN_SAVING = 0.03, 0.15


def with_exits(
    backbone: EncoderBackbone, model: Candidate, training: Split, validation: Split
) -> tuple[Candidate, EarlyExit | None]:
    """Returns the model with the exits' weights and its outputs through them, if they cost nothing."""
    head, layers = backbone.task.head, backbone.architecture.layers
    if not head.answer_output or backbone.task.uses_windows or backbone.task.is_bi_encoder:
        return model, None
    # An exit is less sure than all layers, so the model would abstain more often.
    if backbone.task.options.get("target_precision"):
        return model, None

    def answers(outputs: np.ndarray) -> np.ndarray:
        return head.predictions(outputs, model.validation)[head.answer_output].reshape(len(outputs), -1)

    full_answers = answers(model.outputs)
    if (informative_rows := count_informative_rows(full_answers)) < _MIN_VALIDATION_ROWS:
        return model, None
    depths = sorted({layers * stage // _STAGES for stage in range(_STAGES)})
    weights, logits = _fit_heads(backbone, model.weights, depths, training, validation)
    scale, ops = head.output_scaling(model.validation)[0], ExitOps(backbone.architecture, {})
    confidence = np.array([head.exit_confidence(ops, tf.constant(part), model.validation) for part in logits])
    differs = np.array([(answers(part / scale) != full_answers).any(1) for part in logits])
    # As in conformal prediction, k changes among n rows mean an expected rate of (k + 1) / (n + 1).
    allowed = math.floor(_MAX_CHANGED * (informative_rows + 1)) - 1
    kept, threshold, exit_of_row = choose_exits(confidence, differs, allowed, head.min_exit_confidence)

    shares = np.bincount(exit_of_row, minlength=len(kept) + 1) / len(exit_of_row)
    kept_depths = [depths[index] for index in kept]
    mean_layers = float(shares @ [*kept_depths, layers])
    if mean_layers > (1 - _MIN_SAVING) * layers:
        log.info("early exit is off, since too few validation texts can be answered by a lower layer")
        return model, None
    log.info("with early exit, validation texts use %.1f of the %d layers", mean_layers, layers)
    outputs = np.array([*(logits[kept] / scale), model.outputs])[exit_of_row, np.arange(len(exit_of_row))]
    early_exit = EarlyExit(
        threshold=threshold,
        exits=[Exit(layers=depth, share=share) for depth, share in zip(kept_depths, shares, strict=False)],
        mean_layers=mean_layers,
        rows=len(outputs),
        changed=int((answers(outputs) != full_answers).any(1).sum()),
    )
    exit_weights = {name: value for index in kept for name, value in weights[index].items()}
    return dataclasses.replace(model, weights=model.weights | exit_weights, outputs=outputs), early_exit


def choose_exits(
    confidence: np.ndarray, differs: np.ndarray, allowed: int, lowest: float
) -> tuple[list[int], float, np.ndarray]:
    """Returns the exits worth keeping, their threshold, and each row's index among them or one past them.

    The arrays are [exits, rows]. The threshold falls towards `lowest` while at most `allowed` answers change.
    """
    kept = list(range(len(confidence)))
    while True:
        # The row of infinities stands for the full model, which takes whatever is left.
        stages = np.vstack([confidence[kept], np.full(confidence.shape[1], np.inf)])
        is_change = np.vstack([differs[kept], np.zeros(confidence.shape[1], bool)])
        # The changes can only grow where the threshold passes a differing answer's confidence.
        candidates = np.unique(stages[is_change & (stages >= lowest)])[::-1]
        threshold = lowest
        for candidate in candidates:
            if np.take_along_axis(is_change, (stages >= candidate).argmax(0)[None], 0).sum() > allowed:
                above = stages[(stages > candidate) & np.isfinite(stages)]
                # Halfway to the next confidence, since training and the export round differently.
                threshold = float(candidate + above.min(initial=candidate + 2)) / 2
                break
        exit_of_row = (stages.astype(float) >= threshold).argmax(0)
        shares = np.bincount(exit_of_row, minlength=len(stages))[:-1] / len(exit_of_row)
        if shares.min(initial=1) >= _MIN_EXIT_SHARE:
            return kept, threshold, exit_of_row
        del kept[shares.argmin()]


def _fit_heads(
    backbone: EncoderBackbone,
    trained: Mapping[str, np.ndarray],
    depths: Sequence[int],
    training: Split,
    validation: Split,
) -> tuple[list[HeadWeights], np.ndarray]:
    """Returns each exit's weights, and its calibrated validation logits."""
    sample = np.random.default_rng(0).permutation(training.labelled_rows or len(training.rows))
    sample = sample[np.cumsum(training.rows.lengths(sample)) <= _MAX_TRAINING_TOKENS]
    rows = TokenRows.concatenate([training.rows.take(sample), validation.rows])
    objective, heads, logits = backbone.task.objective, [], []
    for depth, features in zip(depths, _mean_vectors(backbone, trained, depths, rows), strict=True):
        fitted_on, held_out = np.split(features, [len(sample)])
        splits = Split(fitted_on, training.targets[sample]), Split(held_out, validation.targets)
        kernel, bias = _fit_head(objective, *splits)
        name = exit_scope(objective.scope, depth)
        heads.append({f"{name}/kernel": kernel, f"{name}/bias": bias})
        logits.append(held_out @ kernel + bias)
    return heads, np.array(logits)


def _fit_head(objective: Objective, training: Split, validation: Split) -> tuple[np.ndarray, np.ndarray]:
    """Returns a kernel and a bias into which the features' scaling and the temperature are folded."""
    scope = objective.scope
    linear = LinearFit(objective, standardizing_weights(training.rows, scope))
    head = linear.fit_best_penalty(training, validation)
    temperature = objective.validate(linear.outputs(head, validation.rows), validation.targets)["temperature"]
    kernel = head[f"{scope}/output/kernel"] * head[f"{scope}/gain"]
    bias = head[f"{scope}/output/bias"] - head[f"{scope}/centre"] @ kernel
    return kernel / np.float32(temperature), bias / np.float32(temperature)


def _mean_vectors(
    backbone: EncoderBackbone, trained: Mapping[str, np.ndarray], depths: Sequence[int], rows: TokenRows
) -> list[np.ndarray]:
    """Returns each row's mean vector at each depth, from one pass through the layers."""
    weights = {name: tf.Variable(value, trainable=False) for name, value in trained.items()}

    @tf.function(input_signature=[batch_signature()], autograph=False)
    def means(batch: PackedBatch) -> list[tf.Tensor]:
        stage = TensorFlowStage(backbone.architecture, weights, batch)
        return [(stage := stage.after(depth)).mean() for depth in depths]

    batches, parts = rows.groups_by_length(_BATCH_TOKENS), []
    for done, indices in enumerate(batches, 1):
        parts.append(means(rows.pack(indices)))
        progress("early exit", done, len(batches))
    places = np.argsort(np.concatenate(batches))
    return [np.concatenate(vectors)[places] for vectors in zip(*parts, strict=True)]
