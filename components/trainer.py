"""The run_fn of TFX's Trainer."""

from __future__ import annotations

import dataclasses
import io
import os
from typing import Any, TypeGuard

import numpy as np
import tensorflow_transform as tft
from tfx.components.trainer.fn_args_utils import FnArgs
from tfx.utils import io_utils

from components import artifacts
from components.digests import code_digest, digest_of
from components.live_model import manifest_in, trained_rows
from components.serving_folder import FORMAT_VERSION, MANIFEST, TRAINED_ROWS, Manifest, read_manifest
from components.transformed import Transformed
from models import machines
from models.bodies import EncoderBody
from models.checkpoint import (
    ENCODER_FOLDER,
    Checkpoint,
    Version,
    encoder_files,
    exported_weights,
    open_checkpoint,
)
from models.distillation import Teacher
from models.export import export
from models.head import is_head
from models.job import Job, Records
from models.settings import TrainingSettings
from models.tasks import task_for
from preprocessing.errors import RunFailed
from preprocessing.progress import log
from preprocessing.sequences import Layout
from preprocessing.transform import SavedTransform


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
    material, recipe = _identify(profile, settings, train, validation)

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
    teacher = Teacher(settings.teacher) if settings.teacher else None
    weights = _first_weights(checkpoint, profile, parent, arguments.base_model)
    job = _job(
        checkpoint, weights, (train, validation), layout, profile, settings, teacher, warm=bool(parent)
    )
    records = Records(os.path.join(arguments.custom_config["checkpoints"], model_id), arguments.model_run_dir)
    trained = machines.lead(job, records) if machines.role() else job.run(records)

    export(
        folder,
        job.body,
        trained.best,
        layout,
        SavedTransform(arguments.transform_graph_path),
        profile["inputs"],
    )
    # What the models that this one comes from have learnt, it has learnt too.
    sources = [str(one.path) for one in (checkpoint, teacher and teacher.version) if _knows_answers(one)]
    inherited = map(trained_rows, sources + [arguments.base_model] * bool(parent))
    keys = io.BytesIO()
    np.save(
        keys,
        np.unique(
            np.concatenate([train.keys[: profile["data"]["rows"]["train"]], validation.keys, *inherited])
        ),
    )
    task = job.body.task
    files = encoder_files(checkpoint, profile["layers"], task.pretrained_head, task.reads_pairs_apart)
    files = {f"{ENCODER_FOLDER}/{name}": content for name, content in files.items()} | {
        TRAINED_ROWS: keys.getvalue()
    }
    for name, content in files.items():
        io_utils.write_bytes_file(os.path.join(folder, name), content)
    manifest = {
        "format_version": FORMAT_VERSION,
        "model_id": model_id,
        "recipe": recipe,
        "material": material,
        "labels": task.labels,
        "training": trained.summary | {"warm_started_from": parent and parent["version"]},
    }
    artifacts.write_json(folder, MANIFEST, manifest | profile)


def _knows_answers(source: object) -> TypeGuard[Version]:
    return isinstance(source, Version) and task_for(read_manifest(source.path)).learns_answers


def _first_weights(
    checkpoint: Checkpoint, profile: dict[str, Any], parent: Manifest | None, parent_folder: str
) -> dict[str, np.ndarray]:
    head = task_for(profile).pretrained_head
    if parent:
        kept = head and parent["task"] == profile["task"]
        saved = exported_weights(parent_folder)
        weights = {name: value for name, value in saved.items() if kept or not is_head(name)}
    else:
        weights = checkpoint.weights(head)
    if head and not any(map(is_head, weights)):
        log.info("the encoder has no trained head for this task, so a new one is trained")
    return weights


def _job(
    checkpoint: Checkpoint,
    weights: dict[str, np.ndarray],
    splits: tuple[Transformed, Transformed],
    layout: Layout,
    profile: dict[str, Any],
    settings: TrainingSettings,
    teacher: Teacher | None,
    warm: bool,
) -> Job:
    task, size = task_for(profile), dataclasses.replace(checkpoint.architecture, layers=profile["layers"])
    body = EncoderBody.of(size, task, settings, layout.max_length)
    rows = profile["data"]["rows"]["train"]
    labelled, unlabelled = splits[0][:rows], splits[0][rows:]
    data = labelled.examples(task, layout)
    if teacher:
        # They are given some label or other, which is never learnt.
        spare = (
            unlabelled.examples(task, layout, labelled[:1].labels * len(unlabelled)) if unlabelled else None
        )
        data = teacher.taught(body, data, spare, settings)
    # An encoder that has only guessed words cannot compare texts, and a head fitted to it holds it back.
    fresh_head = task.reads_pairs_together and not (warm or teacher or checkpoint.embeds_texts)
    return Job(body, weights, (data, splits[1].examples(task, layout)), settings, warm, fresh_head)


def _identify(
    profile: dict[str, Any], settings: TrainingSettings, train: Transformed, validation: Transformed
) -> tuple[str, str]:
    """Digests of what a model learns from, in any order, and of all that decides its cold-start weights.

    A rollback goes by the first, so that neither an upgrade nor reordered rows undo it.
    """
    rows, tokens = train.digests()
    material = digest_of(
        rows,
        [profile["label_counts"], profile["encoder"]["digest"], profile["tokens"]["max_length"]],
        settings.model_dump(exclude={"encoder", "teacher", "checkpoint_seconds"}, exclude_defaults=True),
        profile["teacher"] and profile["teacher"]["digest"],
    )
    return material, digest_of(material, tokens, validation.digests(), code_digest())
