"""Profile: looks at the examples through the encoder, and fixes what Transform and Trainer build on."""

import dataclasses

import tensorflow as tf
from tfx.dsl.component.experimental.annotations import InputArtifact, OutputArtifact, Parameter
from tfx.dsl.component.experimental.decorators import component
from tfx.types.standard_artifacts import Examples, HyperParameters

from components import artifacts
from models.checkpoint import Checkpoint
from models.fitness import examine_texts
from models.settings import ModelSettings
from preprocessing.features import TEXTS
from preprocessing.profile import sample_rows
from preprocessing.progress import log


@component
def Profile(
    examples: InputArtifact[Examples],
    profile: OutputArtifact[HyperParameters],
    settings: Parameter[str],
    digest: Parameter[str],
) -> None:
    """`digest` stands for the encoder's files, which TFX's cache cannot see."""
    model = ModelSettings.model_validate_json(settings)
    checkpoint = Checkpoint(model.encoder)
    account = artifacts.read_json(examples.uri, artifacts.ACCOUNT)
    inputs = TEXTS[: len(account["columns"]["text"])]
    sample = sample_rows(account["rows"]["train"])
    texts = artifacts.read_columns(examples.uri, "train", dict.fromkeys(inputs, tf.string), sample)
    tokens = examine_texts(checkpoint, list(texts.values()), model)
    log.info(
        "maximum length: %d tokens, which cuts %.1f%% of rows",
        tokens.max_length,
        100 * tokens.truncated_share,
    )
    artifacts.write_json(
        profile.uri,
        artifacts.PROFILE,
        {
            "task": model.task,
            "inputs": inputs,
            "label_counts": account.pop("train_labels"),
            "encoder": {"name": model.encoder, "digest": checkpoint.digest()},
            "tokens": dataclasses.asdict(tokens),
            "data": account,
        },
    )
