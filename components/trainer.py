"""The run_fn of TFX's Trainer: trains on Transform's examples, and exports the model with its manifest."""

import dataclasses
import io
import json
import os
import time
from collections.abc import Sequence
from typing import TypeGuard

import numpy as np
import tensorflow as tf
import tensorflow_transform as tft
from tfx.components.trainer.fn_args_utils import FnArgs

from common.digests import code_digest, digest_of
from common.errors import RunFailed
from common.progress import log
from common.storage import copy_folder, read_file_or_none
from components import artifacts
from components.live_model import read_live_manifest
from components.transformed import Digests, TransformedSplit
from evaluation.suspect_labels import find_suspects
from models.early_exit.fitting import with_exits
from models.encoders.checkpoint import (
    ENCODER_FOLDER,
    VersionCheckpoint,
    encoder_files,
    exported_weights,
    open_checkpoint,
)
from models.encoders.hub import at_revision
from models.export.saved_model import write_saved_model
from models.settings import TrainingSettings
from models.tasks import task_for
from models.tasks.head import is_head
from models.training import multi_worker
from models.training.distillation import Teacher
from models.training.job import Job, JobPaths
from preprocessing.datasets.near_copies import distinct_rows
from preprocessing.features import KEY, LABEL, NEAR_COPY_KEY, ROW
from preprocessing.tokenization.sequences import Layout
from preprocessing.transform import SavedTransform
from registry.records import FORMAT_VERSION, CandidateManifest, JobProfile, Manifest, TrainingSummary
from registry.versions import MANIFEST, SUSPECTS, TRAINED_NEAR_COPIES, TRAINED_ROWS


def run_fn(arguments: FnArgs) -> None:
    settings = TrainingSettings.model_validate(arguments.custom_config["settings"])
    profile, folder = JobProfile(**arguments.hyperparameters), arguments.serving_model_dir
    checkpoint = open_checkpoint(at_revision(profile.encoder.name, profile.encoder.revision))
    if checkpoint.digest() != profile.encoder.digest:
        raise RunFailed(f"The files of {profile.encoder.name} changed during the run. Run it again.")
    spec = tft.TFTransformOutput(arguments.transform_graph_path).transformed_feature_spec()
    train = TransformedSplit.read(arguments.train_files, spec)
    all_validation = TransformedSplit.read(arguments.eval_files, spec)
    task = task_for(profile)
    # Validation drops duplicates, so that one often repeated text cannot decide which checkpoint is kept.
    label_codes = task.label_reader.label_codes(all_validation.labels)
    validation = all_validation.take(distinct_rows(all_validation.column(NEAR_COPY_KEY), label_codes))
    digests = train.digests(), validation.digests()
    data_digest, recipe_digest = _training_digests(profile, settings, *digests)

    # The parent is the live model, if this run warm-starts from it.
    parent = read_live_manifest(arguments.base_model)
    if parent and parent.recipe == recipe_digest:
        log.info("the live model was trained on the same data and settings, so it is the candidate")
        copy_folder(arguments.base_model, folder)
        artifacts.write_json(folder, MANIFEST, parent.to_json() | profile.to_json())
        return
    if parent and (
        parent.encoder.digest != profile.encoder.digest
        or (parent.layers or checkpoint.architecture.layers) != profile.layers
    ):
        log.info("the live model has another encoder, so this is a cold start")
        parent = None
    parent_id = parent and parent.model_id

    layout = Layout(checkpoint.vocabulary, profile.tokens.max_length)
    labelled_rows = profile.data.rows["train"]
    labelled, unlabelled = (train[:labelled_rows], validation), train[labelled_rows:]
    splits = [split.examples(task, layout) for split in labelled]
    if unlabelled:
        # Unlabelled rows get a placeholder label, which the loss never uses.
        splits.append(unlabelled.examples(task, layout, train[:1].labels * len(unlabelled)))
    weights = _warm_start_weights(profile, parent, arguments.base_model) if parent else None
    job = Job.of(checkpoint, task, layout.max_length, splits, settings, weights)
    # These settings affect only the export, so runs that differ in them share their training checkpoints.
    export_defaults = {"target_precision": None, "serving_precision": "float32", "early_exit": True}
    _, resume_digest = _training_digests(profile, settings.model_copy(update=export_defaults), *digests)
    checkpoints, job_id = arguments.custom_config["checkpoints"], digest_of(resume_digest, parent_id)[:16]
    job_folders = JobPaths(os.path.join(checkpoints, job_id), arguments.model_run_dir)
    trained = multi_worker.run_as_chief(job, job_folders) if multi_worker.role() else job.run(job_folders)

    best, early_exit, started = trained.best, None, time.perf_counter()
    if settings.early_exit:
        best, early_exit = with_exits(job.backbone, best, *splits[:2])
    seconds = round(trained.summary["seconds"] + time.perf_counter() - started, 1)
    thresholds = task.objective.fit_thresholds(best.outputs, best.targets, best.validation)
    best = dataclasses.replace(best, validation=best.validation | thresholds)
    transform, dtype = SavedTransform(arguments.transform_graph_path), tf.as_dtype(settings.serving_precision)
    write_saved_model(folder, job.backbone, best, layout, transform, profile.inputs, dtype, early_exit)

    # The earlier versions whose weights this model started from. It has seen their training rows too.
    ancestors = [str(checkpoint.path)] if _was_trained_on_labels(checkpoint) else []
    ancestors += [arguments.base_model] if parent else []
    files = _trained_key_files(settings, (labelled[0], all_validation), ancestors)
    rows = [{LABEL: split.labels, KEY: split.column(KEY), ROW: split.column(ROW)} for split in labelled]
    suspects = find_suspects(task, trained.out_of_fold, rows, _read_keys(ancestors, TRAINED_ROWS))
    files[SUSPECTS] = json.dumps(suspects).encode()
    encoder = encoder_files(checkpoint, profile.layers, task.objective.pretrained_head, task.is_bi_encoder)
    files |= {f"{ENCODER_FOLDER}/{name}": content for name, content in encoder.items()}
    for name, content in files.items():
        artifacts.write(folder, name, content)
    summary = trained.summary | {"validation": best.validation, "seconds": seconds}
    summary |= {"pooling": job.backbone.pooling, "early_exit": early_exit}
    manifest = CandidateManifest(
        **profile.to_json(),
        format_version=FORMAT_VERSION,
        model_id=digest_of(recipe_digest, parent_id)[:16],
        recipe=recipe_digest,
        material=data_digest,
        labels=task.labels,
        training=TrainingSummary(**summary, warm_started_from=parent and parent.version),
    )
    artifacts.write_json(folder, MANIFEST, manifest.to_json())


def _trained_key_files(
    settings: TrainingSettings, splits: Sequence[TransformedSplit], ancestors: list[str]
) -> dict[str, bytes]:
    """Returns the files with the hashes of every text that the model, its ancestors or its teacher saw."""
    teacher = Teacher(settings.teacher).version if settings.teacher else None
    folders = ancestors + ([str(teacher.path)] if _was_trained_on_labels(teacher) else [])
    files = {}
    for name, column in ((TRAINED_ROWS, KEY), (TRAINED_NEAR_COPIES, NEAR_COPY_KEY)):
        keys = [*(split.column(column) for split in splits), _read_keys(folders, name)]
        np.save(file := io.BytesIO(), np.unique(np.concatenate(keys)))
        files[name] = file.getvalue()
    return files


def _read_keys(folders: Sequence[str], name: str) -> np.ndarray:
    files = filter(None, (read_file_or_none(os.path.join(folder, name)) for folder in folders))
    return np.concatenate([np.zeros(0, np.int64), *(np.load(io.BytesIO(file)) for file in files)])


def _was_trained_on_labels(source: object) -> TypeGuard[VersionCheckpoint]:
    return isinstance(source, VersionCheckpoint) and task_for(source.manifest).memorizes_labels


def _warm_start_weights(profile: JobProfile, parent: Manifest, folder: str) -> dict[str, np.ndarray]:
    keep_head = task_for(profile).objective.pretrained_head and parent.task == profile.task
    return {name: value for name, value in exported_weights(folder).items() if keep_head or not is_head(name)}


def _training_digests(
    profile: JobProfile, settings: TrainingSettings, train: Digests, validation: Digests
) -> tuple[str, str]:
    """Returns the two hashes that a manifest stores as `material` and `recipe`.

    The first covers the training rows, in any order, and the settings. It identifies a model that was rolled
    back, even after an upgrade or with reordered rows. The second adds the row order, the tokens, the
    validation split and the code, so it covers everything that determines the weights of a cold start.
    """
    rows, tokens = train
    data_digest = digest_of(
        rows,
        [profile.label_counts, profile.encoder.digest, profile.tokens.max_length],
        settings.model_dump(
            exclude={"encoder", "preset", "teacher", "checkpoint_seconds"}, exclude_defaults=True
        ),
        profile.teacher and profile.teacher.digest,
    )
    return data_digest, digest_of(data_digest, tokens, validation, code_digest())
