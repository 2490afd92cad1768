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
from components.serving_folder import FORMAT_VERSION, MANIFEST, TRAINED_ROWS, read_manifest
from models import machines
from models.bodies import EncoderBody
from models.checkpoint import ENCODER_FOLDER, Version, encoder_files, exported_weights, open_checkpoint
from models.distillation import Teacher
from models.export import export
from models.head import is_head
from models.job import Job, Records
from models.settings import TrainingSettings
from models.split import Split
from models.tasks import task_for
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
    columns, rows = _read_columns(arguments.train_files, features), profile["data"]["rows"]["train"]
    held_out, labelled = _read_columns(arguments.eval_files, features), _rows(columns, slice(rows))
    data, validation = (task.examples(layout, pieces_in(one), _labels(one)) for one in (labelled, held_out))
    teacher = Teacher(settings.teacher) if settings.teacher else None
    keys = np.union1d(labelled[KEY], held_out[KEY])
    # Another run's model may have learnt these very labels.
    for source in (checkpoint, teacher and teacher.version):
        if isinstance(source, Version) and task_for(read_manifest(source.path)).learns_answers:
            keys = np.union1d(keys, trained_rows(str(source.path)))
    material, recipe = _identify(profile, settings, (data, validation), columns)

    parent = manifest_in(arguments.base_model)
    if parent and parent["recipe"] == recipe:
        log.info("the live model was trained on just this, so it is the candidate")
        io_utils.copy_dir(arguments.base_model, folder)
        artifacts.write_json(folder, MANIFEST, parent | profile)
        return
    architecture = dataclasses.replace(checkpoint.architecture, layers=profile["layers"])
    other_size = parent and parent.get("layers", checkpoint.architecture.layers) != architecture.layers
    if parent and (other_size or parent["encoder"]["digest"] != profile["encoder"]["digest"]):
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

    if settings.dropout is not None:
        architecture = dataclasses.replace(
            architecture, dropout=settings.dropout, attention_dropout=settings.dropout
        )
    body = EncoderBody(architecture, task, settings.pooling, layout.max_length * (1 + task.reads_pairs_apart))
    if teacher:
        # They are given some label or other, which is never learnt.
        spare = _rows(columns, slice(rows, None))
        labels = _labels(labelled)[:1] * len(spare[ROW])
        data = teacher.taught(
            body, data, task.examples(layout, pieces_in(spare), labels) if labels else None, settings
        )
    # An encoder that has only guessed words cannot compare texts, and a head fitted to it holds it back.
    fresh_head = task.reads_pairs_together and not (parent or teacher or checkpoint.embeds_texts)
    job = Job(body, encoder, (data, validation), settings, warm=bool(parent), fresh_head=fresh_head)
    records = Records(os.path.join(arguments.custom_config["checkpoints"], model_id), arguments.model_run_dir)
    trained = machines.lead(job, records) if machines.role() else job.run(records)

    transform = SavedTransform(arguments.transform_graph_path)
    export(folder, body, trained.best, layout, transform, profile["inputs"])
    described = encoder_files(checkpoint, architecture.layers, task.pretrained_head, task.reads_pairs_apart)
    for name, content in described.items():
        io_utils.write_bytes_file(os.path.join(folder, ENCODER_FOLDER, name), content)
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


def _read_columns(patterns: Sequence[str], features: dict[str, Any]) -> dict[str, Any]:
    """A transformed split's features in row order."""
    batches = list(artifacts.example_batches(patterns, features))
    order = np.argsort(np.concatenate([batch[ROW].numpy()[:, 0] for batch in batches]))
    return {name: tf.gather(tf.concat([batch.pop(name) for batch in batches], 0), order) for name in features}


def _rows(columns: dict[str, Any], rows: slice) -> dict[str, Any]:
    return {name: values[rows] for name, values in columns.items()}


def _labels(columns: dict[str, Any]) -> list[str]:
    return [label.decode() for label in columns[LABEL].numpy()[:, 0]]


def _identify(
    profile: dict[str, Any], settings: TrainingSettings, splits: Sequence[Split], columns: dict[str, Any]
) -> tuple[str, str]:
    """Digests of what a model learns from, in any order, and of all that decides its cold-start weights.

    A rollback goes by the first, so that neither an upgrade nor reordered rows undo it.
    """
    train_keys, label_keys = columns[KEY].numpy()[:, 0], value_keys(pa.chunked_array([_labels(columns)]))
    order = np.lexsort((label_keys, train_keys))
    material = digest_of(
        _digest_arrays(train_keys[order], label_keys[order]),
        [profile["label_counts"], profile["encoder"]["digest"], profile["tokens"]["max_length"]],
        settings.model_dump(exclude={"encoder", "teacher", "checkpoint_seconds"}, exclude_defaults=True),
        profile["teacher"] and profile["teacher"]["digest"],
    )
    exact = [
        _digest_arrays(rows.token_ids, rows.segment_ids, rows.row_splits, targets)
        for rows, targets, *_ in splits
    ]
    return material, digest_of(material, exact, _digest_arrays(train_keys), code_digest())


def _digest_arrays(*arrays: np.ndarray) -> list[str]:
    return [hashlib.sha256(np.ascontiguousarray(array).data).hexdigest() for array in arrays]
