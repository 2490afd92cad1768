"""Runs a plain function over a few large items on any Beam runner."""

import pickle
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import apache_beam as beam

from common.errors import InputError
from common.storage import read_file, scratch_folder, write_file


def beam_args_of(pipeline: beam.Pipeline) -> list[str]:
    """Returns the pipeline's arguments. A pipeline runs only once, and a step may need several."""
    return list(pipeline.options._flags)


def map_on_beam[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item], beam_args: Sequence[str], scratch: str
) -> Iterator[Result]:
    """Yields `function(item)` in order. Workers must be able to import `function` and reach `scratch`.

    Items and results pass through files, because a runner holds its elements in memory or caps their size.
    """
    with scratch_folder(scratch) as folder:
        paths = []
        for number, item in enumerate(items):
            paths.append(f"{folder}/{number}")
            write_file(paths[-1], pickle.dumps(item))
        with beam.Pipeline(argv=list(beam_args)) as pipeline:
            _ = pipeline | beam.Create(paths) | beam.Map(_apply, function)
        for path in paths:
            result = pickle.loads(read_file(f"{path}.result"))
            if isinstance(result, InputError):
                raise result
            yield result


def _apply(path: str, function: Callable[[Any], Any]) -> None:
    try:
        result = function(pickle.loads(read_file(path)))
    except InputError as error:
        # If it were raised here, the runner would retry it and then wrap it in an error of its own.
        result = error
    write_file(f"{path}.result", pickle.dumps(result))
