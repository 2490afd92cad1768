"""The file of examples that every model must get right."""

from __future__ import annotations

from common.errors import InputError
from preprocessing.datasets.dataset import ParsedFile, read_source
from preprocessing.labels.by_task import label_reader_for
from preprocessing.reading.sources import Source
from preprocessing.settings import DataSettings


def read_must_pass(path: str, settings: DataSettings, task: str) -> ParsedFile:
    """It has the data's text and label columns. A row that cannot be read must not pass by being skipped."""
    plain = settings.model_copy(update={"group": None, "slices": ()})
    sheet = read_source(Source(path, "test"), plain, label_reader_for(task))
    if sheet.skipped:
        raise InputError(f"{path}, line {sheet.skipped[0].line}: {sheet.skipped[0].reason}.")
    return sheet
