"""The run_fn of TFX's Trainer."""

from __future__ import annotations

import dataclasses
import io
import json
import os
from collections.abc import Sequence
from typing import Any, TypeGuard

import numpy as np
import tensorflow as tf
import tensorflow_transform as tft
from tfx.components.trainer.fn_args_utils import FnArgs
from tfx.utils import io_utils

from common.digests import code_digest, digest_of
from common.errors import RunFailed
from common.progress import log
from components import artifacts
from components.live_model import manifest_in
from components.transformed import Digests, Transformed
from evaluation.suspect_labels import suspects
from models.encoders.checkpoint import (
    ENCODER_FOLDER,
    Version,
    encoder_files,
    exported_weights,
    open_checkpoint,
)
from models.export.saved_model import export
from models.settings import TrainingSettings
from models.tasks import task_for
from models.tasks.base import Task
from models.tasks.head import is_head
from models.training import multi_worker
from models.training.distillation import Teacher
from models.training.job import Job, JobFolders
from models.training.recipe import TrainingResult
from preprocessing.datasets.near_copies import distinct_rows
from preprocessing.features import KEY, NEAR_COPY_KEY, ROW
from preprocessing.tokenization.sequences import Layout
from preprocessing.transform import SavedTransform
from registry.versions import FORMAT_VERSION, MANIFEST, SUSPECTS, TRAINED_NEAR_COPIES, TRAINED_ROWS, Manifest


def run_fn(arguments: FnArgs) -> None:
    settings = TrainingSettings.model_validate(arguments.custom_config["settings"])
    profile, folder = arguments.hyperparameters, arguments.serving_model_dir
    checkpoint = open_checkpoint(settings.encoder)
    if checkpoint.digest() != profile["encoder"]["digest"]:
        raise RunFailed(f"The files of the encoder {settings.encoder} changed during the run. Run it again.")
    spec = tft.TFTransformOutput(arguments.transform_graph_path).transformed_feature_spec()
    train, validation = (
        Transformed.read(files, spec) for files in (arguments.train_files, arguments.eval_files)
    )
    task = task_for(profile)
    # A canned message must not decide which checkpoint is kept, so each validation text counts once.
    validation_rows = distinct_rows(
        validation.column(NEAR_COPY_KEY), task.label_reader.codes(validation.labels)
    )
    all_validation, validation = validation, validation.take(validation_rows)
    digests = train.digests(), validation.digests()
    material, recipe = _identify(profile, settings, *digests)

    parent = manifest_in(arguments.base_model)
    if parent and parent["recipe"] == recipe:
        log.info("the live model was trained on just this, so it is the candidate")
        io_utils.copy_dir(arguments.base_model, folder)
        artifacts.write_json(folder, MANIFEST, parent | profile)
        return
    if parent and (
        parent["encoder"]["digest"] != profile["encoder"]["digest"]
        or parent.get("layers", checkpoint.architecture.layers) != profile["layers"]
    ):
        log.info("the live model has another encoder, so this is a cold start")
        parent = None
    model_id = digest_of(recipe, parent and parent["model_id"])[:16]

    layout = Layout(checkpoint.vocabulary, profile["tokens"]["max_length"])
    rows = profile["data"]["rows"]["train"]
    labelled, unlabelled = (train[:rows], validation), train[rows:]
    splits = [split.examples(task, layout) for split in labelled]
    if unlabelled:
        # They are given some label or other, which is never learnt.
        splits.append(unlabelled.examples(task, layout, train[:1].labels * len(unlabelled)))
    weights = _inherited_weights(profile, parent, arguments.base_model) if parent else None
    job = Job.of(checkpoint, task, layout.max_length, splits, settings, weights)
    # These need a new export, and no new training.
    exporting = {"target_precision": None, "serving_precision": "float32"}
    _, learnt = _identify(profile, settings.model_copy(update=exporting), *digests)
    saved = os.path.join(
        arguments.custom_config["checkpoints"], digest_of(learnt, parent and parent["model_id"])[:16]
    )
    records = JobFolders(saved, arguments.model_run_dir)
    trained = multi_worker.lead(job, records) if multi_worker.role() else job.run(records)

    best = trained.best
    best = dataclasses.replace(
        best, validation=best.validation | task.fit_thresholds(best.outputs, best.targets, best.validation)
    )
    transform, dtype = SavedTransform(arguments.transform_graph_path), tf.as_dtype(settings.serving_precision)
    export(folder, job.backbone, best, layout, transform, profile["inputs"], dtype)

    sources = [str(checkpoint.path)] if _knows_answers(checkpoint) else []
    sources += [arguments.base_model] * bool(parent)
    files = _trained_rows(settings, (labelled[0], all_validation), sources)
    files[SUSPECTS] = _suspects(task, trained, labelled, sources)
    described = encoder_files(checkpoint, profile["layers"], task.pretrained_head, task.reads_pairs_apart)
    for name, content in (
        files | {f"{ENCODER_FOLDER}/{name}": one for name, one in described.items()}
    ).items():
        io_utils.write_bytes_file(os.path.join(folder, name), content)
    manifest = {
        "format_version": FORMAT_VERSION,
        "model_id": model_id,
        "recipe": recipe,
        "material": material,
        "labels": task.labels,
        "training": trained.summary
        | {"validation": best.validation, "warm_started_from": parent and parent["version"]},
    }
    artifacts.write_json(folder, MANIFEST, manifest | profile)


def _trained_rows(
    settings: TrainingSettings, splits: Sequence[Transformed], sources: list[str]
) -> dict[str, bytes]:
    """Returns the files that list what the model has learnt. `sources` are where its weights began."""
    teacher = Teacher(settings.teacher).version if settings.teacher else None
    sources = sources + ([str(teacher.path)] if _knows_answers(teacher) else [])
    files = {}
    for name, column in ((TRAINED_ROWS, KEY), (TRAINED_NEAR_COPIES, NEAR_COPY_KEY)):
        keys = [*(split.column(column) for split in splits), _stored_keys(sources, name)]
        np.save(file := io.BytesIO(), np.unique(np.concatenate(keys)))
        files[name] = file.getvalue()
    return files


def _suspects(
    task: Task, trained: TrainingResult, splits: Sequence[Transformed], sources: list[str]
) -> bytes:
    known = _stored_keys(sources, TRAINED_ROWS)
    unseen = [~np.isin(split.column(KEY), known) for split in splits]
    doubted = suspects(task, trained.out_of_fold, [split.labels for split in splits], unseen)
    numbers = {"train": splits[0].column(ROW), "validation": splits[1].column(ROW)}
    rows = [one | {"row": int(numbers[one["split"]][one["row"]])} for one in doubted["rows"]]
    return json.dumps(doubted | {"rows": rows}).encode()


def _stored_keys(folders: Sequence[str], name: str) -> np.ndarray:
    files = filter(None, (artifacts.read_file_or_none(folder, name) for folder in folders))
    return np.concatenate([np.zeros(0, np.int64), *(np.load(io.BytesIO(file)) for file in files)])


def _knows_answers(source: object) -> TypeGuard[Version]:
    return isinstance(source, Version) and task_for(source.manifest).learns_answers


def _inherited_weights(profile: dict[str, Any], parent: Manifest, folder: str) -> dict[str, np.ndarray]:
    kept = task_for(profile).pretrained_head and parent["task"] == profile["task"]
    return {name: value for name, value in exported_weights(folder).items() if kept or not is_head(name)}


def _identify(
    profile: dict[str, Any], settings: TrainingSettings, train: Digests, validation: Digests
) -> tuple[str, str]:
    """Digests of what a model learns from, in any order, and of all that decides its cold-start weights.

    A rollback goes by the first, so that neither an upgrade nor reordered rows undo it.
    """
    rows, tokens = train
    material = digest_of(
        rows,
        [profile["label_counts"], profile["encoder"]["digest"], profile["tokens"]["max_length"]],
        settings.model_dump(exclude={"encoder", "teacher", "checkpoint_seconds"}, exclude_defaults=True),
        profile["teacher"] and profile["teacher"]["digest"],
    )
    return material, digest_of(material, tokens, validation, code_digest())
