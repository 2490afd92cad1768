"""Settings for the encoder and its training."""

from typing import Annotated, Literal

from pydantic import Field, PositiveFloat, PositiveInt

from preprocessing.settings import OneOrMore, SettingsSection

FAST_ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
# Stands for an encoder that is yet to be chosen, since a cluster may drop an empty string.
UNKNOWN_ENCODER = "?"


class PresetLimits(SettingsSection):
    """What the choice of an encoder needs to know about the training settings."""

    is_tuned: bool = False  # whether there are settings that suit only the encoder they were chosen for
    has_cluster_gpu: bool = False


class ModelSettings(SettingsSection):
    task: str = "classification"
    encoder: str = ""  # If none is named, `preset` says how one is chosen.
    preset: Literal["auto", "fast", "accurate"] = "auto"
    max_length: int | None = Field(None, ge=8)
    layers: int | None = Field(None, ge=1)
    teacher: str | None = None
    pooling: Literal["mean", "cls", "max"] | None = None  # by default the encoder's own, or else "mean"
    # The settings below apply only to the tasks that list them in `Task.supported_settings`.
    hidden_layers: Annotated[tuple[PositiveInt, ...], OneOrMore] = ()
    class_weights: Literal["balanced"] | dict[str, PositiveFloat] | None = None
    windows: bool = False
    pairs: Literal["together", "apart"] | None = None
    next_sentence: bool = False
    target_precision: float | None = Field(None, gt=0, lt=1)


class TrainingSettings(ModelSettings):
    freeze_encoder: bool = False
    frozen_layers: int | None = Field(None, ge=0)
    epochs: int | None = Field(None, ge=1)
    patience: int = Field(2, ge=1)
    batch_size: int = Field(32, ge=1)
    learning_rate: float | None = Field(None, gt=0, le=1)
    warmup: float = Field(0.1, ge=0, le=1)
    weight_decay: float = Field(0.01, ge=0, le=1)
    clip_norm: float = Field(1.0, gt=0)
    dropout: float | None = Field(None, ge=0, lt=1)
    seed: int = Field(0, ge=0, lt=2**31)
    precision: Literal["float32", "bfloat16", "float16"] | None = None
    serving_precision: Literal["float32", "bfloat16"] = "float32"
    early_exit: bool = True
    xla: bool | None = None
    warm_start: bool = False
    checkpoint_seconds: float = Field(30, ge=0)
