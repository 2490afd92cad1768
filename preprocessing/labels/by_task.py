"""How each task reads its labels. Commands that only read data find it here, without TensorFlow."""

from __future__ import annotations

from common.errors import InputError
from preprocessing.labels.answers import Answers
from preprocessing.labels.base import LabelReader
from preprocessing.labels.lists import LabelLists
from preprocessing.labels.plain import Numbers, OneClass, PlainText, TextPairs
from preprocessing.labels.spans import Spans

_LABELLINGS: dict[str, LabelReader] = {
    "classification": OneClass(),
    "multilabel": LabelLists(),
    "regression": Numbers(),
    "tagging": Spans(),
    "qa": Answers(),
    "embedding": TextPairs(),
    "mlm": PlainText(),
}


def label_reader_for(task: str) -> LabelReader:
    if task not in _LABELLINGS:
        raise InputError(f"task: {task!r} is not one of: {', '.join(_LABELLINGS)}.")
    return _LABELLINGS[task]
