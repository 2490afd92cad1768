"""Whether an encoder and a task suit the texts. `check` and the pipeline both ask here."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

from common.errors import InputError
from models.encoders.checkpoint import Checkpoint, open_checkpoint
from models.settings import ModelSettings
from models.tasks.base import Task
from models.training.distillation import Teacher, student_size
from preprocessing.tokenization.token_profile import TokenProfile, profile_tokens
from preprocessing.tokenization.tokenizer import Tokenizer

_MOST_UNKNOWN_SHARE = 0.10
_MOST_UNREADABLE_SHARE = 0.10
_WIDER_ENCODERS = (
    "google-bert/bert-base-multilingual-cased or FacebookAI/xlm-roberta-base (about 100 languages each)"
)


def examine_texts(
    task: Task, checkpoint: Checkpoint, texts: Sequence[Sequence[str]], settings: ModelSettings
) -> TokenProfile:
    """`texts` holds one column, or two for pairs."""
    size = student_size(checkpoint, settings)
    if (settings.max_length or 0) > size.positions:
        raise InputError(
            f"max_length = {settings.max_length}: the encoder reads at most {size.positions} tokens."
        )
    profile = profile_tokens(Tokenizer(checkpoint.vocabulary), texts, settings.max_length, size.positions)
    if profile.unknown_share > _MOST_UNKNOWN_SHARE or profile.unreadable_share > _MOST_UNREADABLE_SHARE:
        raise InputError(
            f"The encoder {checkpoint.name} cannot spell this text: {profile.unknown_share:.0%} of the "
            f"tokens are unknown to it, and {profile.unreadable_share:.0%} of the rows are a third unknown "
            f"or more. Give --encoder one that knows the language, such as {_WIDER_ENCODERS}."
        )
    if settings.teacher:
        Teacher(settings.teacher).require_fit(task, checkpoint, profile.max_length)
    return dataclasses.replace(profile, truncated_share=0.0) if task.reads_whole_texts else profile


def job_profile(
    task: Task, checkpoint: Checkpoint, settings: ModelSettings, tokens: TokenProfile, account: dict[str, Any]
) -> dict[str, Any]:
    """Returns what is fixed before training. Each manifest repeats it."""
    return {
        "task": settings.task,
        "task_options": task.options,
        "inputs": task.inputs(len(account["columns"]["text"])),
        "label_counts": task.label_counts,
        "encoder": {"name": settings.encoder, "digest": checkpoint.digest()},
        "layers": student_size(checkpoint, settings).layers,
        "teacher": settings.teacher
        and {"name": settings.teacher, "digest": open_checkpoint(settings.teacher).digest()},
        "tokens": dataclasses.asdict(tokens),
        "data": account,
    }
