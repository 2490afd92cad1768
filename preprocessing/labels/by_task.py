"""The label reader of each task. Commands that only read data look it up here, without loading TensorFlow."""

from common.errors import InputError
from preprocessing.labels.answers import AnswerReader
from preprocessing.labels.base import LabelReader
from preprocessing.labels.lists import MultilabelReader
from preprocessing.labels.plain import NumberReader, PlainTextReader, SingleLabelReader, TextPairReader
from preprocessing.labels.spans import SpanReader

_LABEL_READERS: dict[str, LabelReader] = {
    "classification": SingleLabelReader(),
    "multilabel": MultilabelReader(),
    "regression": NumberReader(),
    "tagging": SpanReader(),
    "qa": AnswerReader(),
    "embedding": TextPairReader(),
    "mlm": PlainTextReader(),
}


def label_reader_for(task: str) -> LabelReader:
    if task not in _LABEL_READERS:
        raise InputError(f"task: {task!r} is not one of: {', '.join(_LABEL_READERS)}.")
    return _LABEL_READERS[task]
