"""Checks that an encoder and a task suit the texts, both for `bertline check` and for the pipeline."""

from collections.abc import Sequence

from common.errors import InputError
from models.encoders.checkpoint import Checkpoint, open_checkpoint
from models.settings import ModelSettings
from models.tasks.base import Task
from models.training.distillation import Teacher, student_architecture
from preprocessing.records import DataSummary, TokenStatistics
from preprocessing.tokenization.token_profile import profile_tokens
from preprocessing.tokenization.tokenizer import Tokenizer
from registry.records import JobProfile, ModelSource

_MAX_UNKNOWN_FRACTION = 0.10
_MAX_UNREADABLE_FRACTION = 0.10
_MULTILINGUAL_ENCODERS = (
    "google-bert/bert-base-multilingual-cased or FacebookAI/xlm-roberta-base (about 100 languages each)"
)


def profile_texts(
    task: Task, checkpoint: Checkpoint, texts: Sequence[Sequence[str]], settings: ModelSettings
) -> TokenStatistics:
    """Returns the token statistics of one text column, or two for pairs. Raises InputError on a mismatch."""
    positions = student_architecture(checkpoint, settings).positions
    if (settings.max_length or 0) > positions:
        raise InputError(f"max_length = {settings.max_length}: the encoder reads at most {positions} tokens.")
    profile = profile_tokens(Tokenizer(checkpoint.vocabulary), texts, settings.max_length, positions)
    if profile.unknown_share > _MAX_UNKNOWN_FRACTION or profile.unreadable_share > _MAX_UNREADABLE_FRACTION:
        raise InputError(
            f"The encoder {checkpoint.name} does not suit this text: {profile.unknown_share:.0%} of the "
            f"tokens are unknown to it, and in {profile.unreadable_share:.0%} of the rows at least a third "
            f"are. Choose an --encoder that knows the language, such as {_MULTILINGUAL_ENCODERS}."
        )
    if settings.teacher:
        Teacher(settings.teacher).check_compatible(task, checkpoint, profile.max_length)
    return profile.model_copy(update={"truncated_share": 0.0}) if task.uses_windows else profile


def job_profile(
    task: Task, checkpoint: Checkpoint, settings: ModelSettings, tokens: TokenStatistics, data: DataSummary
) -> JobProfile:
    teacher = settings.teacher
    return JobProfile(
        task=settings.task,
        task_options=task.options,
        inputs=task.head.inputs(len(data.columns.text)),
        label_counts=task.label_counts,
        encoder=ModelSource(name=settings.encoder, digest=checkpoint.digest()),
        layers=student_architecture(checkpoint, settings).layers,
        teacher=teacher and ModelSource(name=teacher, digest=open_checkpoint(teacher).digest()),
        tokens=tokens,
        data=data,
    )
