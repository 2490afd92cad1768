"""How each task reads its labels. Commands that only read data find it here, without TensorFlow."""

from __future__ import annotations

from preprocessing.errors import InputError
from preprocessing.labels.answers import Answers
from preprocessing.labels.base import Labelling
from preprocessing.labels.lists import LabelLists
from preprocessing.labels.plain import Numbers, OneClass, Partners, Prose
from preprocessing.labels.spans import Spans

_LABELLINGS: dict[str, Labelling] = {
    "classification": OneClass(),
    "multilabel": LabelLists(),
    "regression": Numbers(),
    "tagging": Spans(),
    "qa": Answers(),
    "embedding": Partners(),
    "mlm": Prose(),
}


def labelling_for(task: str) -> Labelling:
    if task not in _LABELLINGS:
        raise InputError(f"task: {task!r} is not one of: {', '.join(_LABELLINGS)}.")
    return _LABELLINGS[task]
