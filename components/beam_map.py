"""Runs a plain function over a few large items on any Beam runner."""

import pickle
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import apache_beam as beam
from apache_beam.io.filesystems import FileSystems

from common.errors import InputError


def map_on_beam[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item], beam_args: Sequence[str], scratch: str
) -> Iterator[Result]:
    """Yields `function(item)` in order. Workers must be able to import `function` and reach `scratch`.

    Items and results pass through files, because a runner holds its elements in memory or caps their size.
    """
    folder = FileSystems.join(scratch, f".beam-{uuid.uuid4().hex}", "")
    paths = []
    try:
        for number, item in enumerate(items):
            paths.append(f"{folder}{number}")
            _dump(item, paths[-1])
        with beam.Pipeline(argv=list(beam_args)) as pipeline:
            _ = pipeline | beam.Create(paths) | beam.Map(_apply, function)
        for path in paths:
            result = _load(f"{path}.result")
            if isinstance(result, InputError):
                raise result
            yield result
    finally:
        if paths:
            FileSystems.delete([folder])


def _apply(path: str, function: Callable[[Any], Any]) -> None:
    try:
        result = function(_load(path))
    except InputError as error:
        # If it were raised here, the runner would retry it and then wrap it in an error of its own.
        result = error
    _dump(result, f"{path}.result")


def _dump(value: Any, path: str) -> None:
    with FileSystems.create(path) as file:
        file.write(pickle.dumps(value))


def _load(path: str) -> Any:
    with FileSystems.open(path) as file:
        return pickle.loads(file.read())
