"""`load`: a version that stays in memory, in a process of its own, and answers calls to `predict`."""

import json
import os
import threading
import weakref
from collections.abc import Iterable, Sequence
from typing import Any, Literal, Self

from bertline.api.process import InputError, Process


class Model:
    """One version of a model. It does not follow pushes and rollbacks; call `load` again for that."""

    def __init__(self, path: str | os.PathLike[str], runtime: str = "auto") -> None:
        self.path = os.path.expanduser(path)
        """The version's folder."""
        self._runtime, self._lock = runtime, threading.Lock()
        self._start()

    def predict(self, texts: Iterable[str | Sequence[str]], *, explain: bool = False) -> list[dict[str, Any]]:
        """Returns a dict for each text or pair of texts, as `bertline predict` prints it."""
        if isinstance(texts, str) or hasattr(texts, "columns"):
            raise InputError("Give a list of texts, such as [text] or one column of a data frame.")
        if hasattr(texts, "to_pylist"):  # an Arrow column
            texts = texts.to_pylist()
        rows = [self._row(number, item) for number, item in enumerate(texts)]
        with self._lock:
            # A forked process must not share its parent's pipes, or each could read the other's predictions.
            if self._owner != os.getpid() or not self._stop.alive or not self._process.is_running():
                self._start()
            return self._exchange({"rows": rows, "explain": explain}, replies=len(rows))

    def close(self) -> None:
        """Frees the model's memory. A later `predict` loads it again."""
        with self._lock:
            self._stop()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[type[Self], tuple[str, str]]:
        return type(self), (self.path, self._runtime)

    def __repr__(self) -> str:
        return f"Model({self.path!r})"

    def _start(self) -> None:
        options = ["--json-requests", f"--runtime={self._runtime}"]
        self._process = Process(["predict", *options, "--", self.path], own_session=True)
        self._owner = os.getpid()
        self._stop = weakref.finalize(self, _stop_if_owner, self._process, self._owner)
        [description] = self._exchange(None, replies=1)
        self.path, self._texts_per_row = description["version"], len(description["inputs"])

    def _row(self, number: int, item: Any) -> list[str]:
        row = list(item) if isinstance(item, Iterable) and not isinstance(item, str | dict) else [item]
        if len(row) != self._texts_per_row or not all(isinstance(text, str) for text in row):
            expected = "a string" if self._texts_per_row == 1 else "a pair of strings"
            raise InputError(f"texts[{number}] must be {expected} for this model, but is {item!r:.80}.")
        return row

    def _exchange(self, request: dict[str, Any] | None, replies: int) -> list[dict[str, Any]]:
        try:
            if request:
                print(json.dumps(request), file=self._process.stdin, flush=True)
            return [json.loads(self._process.stdout.readline()) for _ in range(replies)]
        except (BrokenPipeError, json.JSONDecodeError):  # the process has ended
            raise self._process.error() from None
        except BaseException:
            # After an interrupt, the unread predictions would be taken for those of the next call.
            self._stop()
            raise


def load(model: str | os.PathLike[str], runtime: Literal["auto", "saved-model"] = "auto") -> Model:
    """Loads an output folder's live version, or one version's folder, by default in its fastest runtime."""
    return Model(model, runtime)


def _stop_if_owner(process: Process, owner: int) -> None:
    if os.getpid() == owner:
        process.stop()
