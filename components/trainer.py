"""The run_fn of TFX's Trainer."""

from __future__ import annotations

import dataclasses
import hashlib
import io
import os
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import tensorflow as tf
import tensorflow_transform as tft
from tfx.components.trainer.fn_args_utils import FnArgs
from tfx.utils import io_utils

from components import artifacts
from components.digests import code_digest, digest_of
from components.live_model import manifest_in, trained_rows
from components.serving_folder import FORMAT_VERSION, MANIFEST, TRAINED_ROWS
from models import machines
from models.bodies import EncoderBody
from models.checkpoint import Version, exported_weights, open_checkpoint
from models.export import export
from models.head import is_head
from models.job import Job, Records
from models.settings import TrainingSettings
from models.split import Split
from models.tasks import task_for
from models.tasks.base import Task
from preprocessing.errors import RunFailed
from preprocessing.features import KEY, LABEL, ROW
from preprocessing.progress import log
from preprocessing.sequences import Layout
from preprocessing.splits import value_keys
from preprocessing.transform import SavedTransform, pieces_in


def run_fn(arguments: FnArgs) -> None:
    settings = TrainingSettings.model_validate(arguments.custom_config["settings"])
    profile, folder = arguments.hyperparameters, arguments.serving_model_dir
    checkpoint, task = open_checkpoint(settings.encoder), task_for(profile)
    if checkpoint.digest() != profile["encoder"]["digest"]:
        raise RunFailed(f"The files of the encoder {settings.encoder} changed during the run. Run it again.")
    features = tft.TFTransformOutput(arguments.transform_graph_path).transformed_feature_spec()
    layout = Layout(checkpoint.vocabulary, profile["tokens"]["max_length"])
    (data, train_keys, label_keys), (validation, validation_keys, _) = (
        _read_split(files, features, task, layout) for files in (arguments.train_files, arguments.eval_files)
    )
    keys = np.union1d(train_keys, validation_keys)
    # Another run's model, as the encoder, may have learnt these very labels.
    source = manifest_in(str(checkpoint.folder)) if isinstance(checkpoint, Version) else None
    if source and task_for(source).learns_answers:
        keys = np.union1d(keys, trained_rows(str(checkpoint.folder)))
    material, recipe = _identify(profile, settings, (data, validation), train_keys, label_keys)

    parent = manifest_in(arguments.base_model)
    if parent and parent["recipe"] == recipe:
        log.info("the live model was trained on just this, so it is the candidate")
        io_utils.copy_dir(arguments.base_model, folder)
        artifacts.write_json(folder, MANIFEST, parent | profile)
        return
    if parent and parent["encoder"]["digest"] != profile["encoder"]["digest"]:
        log.info("the live model has another encoder, so this is a cold start")
        parent = None
    if parent:
        kept = task.pretrained_head and parent["task"] == profile["task"]
        saved = exported_weights(arguments.base_model)
        encoder = {name: value for name, value in saved.items() if kept or not is_head(name)}
        keys = np.union1d(keys, trained_rows(arguments.base_model))
    else:
        encoder = checkpoint.weights(task.pretrained_head)
    if task.pretrained_head and not any(map(is_head, encoder)):
        log.info("the encoder has no trained head for this task, so a new one is trained")
    model_id = digest_of(recipe, parent and parent["model_id"])[:16]

    architecture = checkpoint.architecture
    if settings.dropout is not None:
        architecture = dataclasses.replace(
            architecture, dropout=settings.dropout, attention_dropout=settings.dropout
        )
    body = EncoderBody(architecture, task, settings.pooling, layout.max_length * (1 + task.reads_pairs_apart))
    job = Job(body, encoder, (data, validation), settings, warm=bool(parent))
    records = Records(os.path.join(arguments.custom_config["checkpoints"], model_id), arguments.model_run_dir)
    trained = machines.lead(job, records) if machines.role() else job.run(records)

    transform = SavedTransform(arguments.transform_graph_path)
    export(folder, body, trained.best, layout, transform, profile["inputs"])
    stored_keys = io.BytesIO()
    np.save(stored_keys, keys)
    io_utils.write_bytes_file(os.path.join(folder, TRAINED_ROWS), stored_keys.getvalue())
    manifest = {
        "format_version": FORMAT_VERSION,
        "model_id": model_id,
        "recipe": recipe,
        "material": material,
        "labels": sorted(profile["label_counts"]),
        "training": trained.summary | {"warm_started_from": parent and parent["version"]},
    }
    artifacts.write_json(folder, MANIFEST, manifest | profile)


def _read_split(
    patterns: Sequence[str], features: dict[str, Any], task: Task, layout: Layout
) -> tuple[Split, np.ndarray, np.ndarray]:
    """A transformed split in row order, and the hashes of its texts and of its labels."""
    batches = list(artifacts.example_batches(patterns, features))
    order = np.argsort(np.concatenate([batch[ROW].numpy()[:, 0] for batch in batches]))
    columns = {
        name: tf.gather(tf.concat([batch.pop(name) for batch in batches], 0), order) for name in features
    }
    labels = [label.decode() for label in columns[LABEL].numpy()[:, 0]]
    split = task.examples(layout, pieces_in(columns), labels)
    return split, columns[KEY].numpy()[:, 0], value_keys(pa.chunked_array([labels]))


def _identify(
    profile: dict[str, Any],
    settings: TrainingSettings,
    splits: Sequence[Split],
    train_keys: np.ndarray,
    label_keys: np.ndarray,
) -> tuple[str, str]:
    """Digests of what a model learns from, in any order, and of all that decides its cold-start weights.

    A rollback goes by the first, so that neither an upgrade nor reordered rows undo it.
    """
    order = np.lexsort((label_keys, train_keys))
    material = digest_of(
        _digest_arrays(train_keys[order], label_keys[order]),
        [profile["label_counts"], profile["encoder"]["digest"], profile["tokens"]["max_length"]],
        settings.model_dump(exclude={"encoder", "checkpoint_seconds"}, exclude_defaults=True),
    )
    exact = [
        _digest_arrays(rows.token_ids, rows.segment_ids, rows.row_splits, targets)
        for rows, targets, *_ in splits
    ]
    return material, digest_of(material, exact, code_digest())


def _digest_arrays(*arrays: np.ndarray) -> list[str]:
    return [hashlib.sha256(np.ascontiguousarray(array).data).hexdigest() for array in arrays]
