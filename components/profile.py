"""Profile: looks at the examples through the encoder, and fixes what Transform and Trainer build on."""

import tensorflow as tf
from tfx.dsl.component.experimental.annotations import InputArtifact, OutputArtifact, Parameter
from tfx.dsl.component.experimental.decorators import component
from tfx.types.standard_artifacts import Examples, HyperParameters

from common.progress import log
from components import artifacts
from models.compatibility import examine_texts, job_profile
from models.encoders.checkpoint import open_checkpoint
from models.settings import ModelSettings
from models.tasks import task_named
from preprocessing.datasets.sampling import sample_for_profile
from preprocessing.features import NEAR_COPY_KEY, TEXTS


@component
def Profile(
    examples: InputArtifact[Examples],
    profile: OutputArtifact[HyperParameters],
    settings: Parameter[str],
    digest: Parameter[str],
) -> None:
    """`digest` stands for the encoder's and the teacher's files, which TFX's cache cannot see."""
    model = ModelSettings.model_validate_json(settings)
    checkpoint = open_checkpoint(model.encoder)
    account = artifacts.read_json(examples.uri, artifacts.ACCOUNT)
    columns = TEXTS[: len(account["columns"]["text"])]
    labels = account.pop("label_counts"), account.pop("label_statistics")
    task = task_named(model.task).of(*labels, model, checkpoint, len(columns))
    keys = artifacts.read_index(examples.uri, "train")[NEAR_COPY_KEY].to_numpy()
    sample = sample_for_profile(keys, account["training_bytes"])
    texts = artifacts.read_columns(examples.uri, "train", dict.fromkeys(columns, tf.string), sample)
    tokens = examine_texts(task, checkpoint, list(texts.values()), model)
    cut = f"which cuts {tokens.truncated_share:.1%} of rows"
    log.info(
        "maximum length: %d tokens, %s",
        tokens.max_length,
        "with longer texts read in windows" if task.reads_whole_texts else cut,
    )
    artifacts.write_json(
        profile.uri, artifacts.PROFILE, job_profile(task, checkpoint, model, tokens, account)
    )
