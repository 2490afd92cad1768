"""The optional log of texts and their predictions. Only its owner can read it."""

import os
import threading
from datetime import UTC, datetime
from pathlib import Path

import orjson

from commands.server.live_version import Served
from commands.server.rest import Columns
from common.errors import InputError
from common.progress import log
from models.inference.decoders import Predictions


class RequestLog:
    """Appends a line for each text to a JSON Lines file for each day, in UTC."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._lock, self._is_failing = folder, threading.Lock(), False
        try:
            self._append(datetime.now(UTC), b"")
        except OSError as error:
            raise InputError(f"--log {folder}: cannot write there: {error.strerror}.") from error

    def write(self, served: Served, texts: Columns, predictions: Predictions) -> bool:
        """Returns whether the lines were written. A full disk must not fail the request."""
        now = datetime.now(UTC)
        common = {"time": now.isoformat(timespec="milliseconds"), "version": served.number}
        rows = zip(*texts.values(), served.model.decoder.to_json_rows(predictions), strict=True)
        records = (common | dict(zip(texts, row, strict=True)) | {"prediction": last} for *row, last in rows)
        lines = b"".join(orjson.dumps(record, option=orjson.OPT_APPEND_NEWLINE) for record in records)
        with self._lock:
            was_failing, self._is_failing = self._is_failing, False
            try:
                self._append(now, lines)
            except OSError as error:
                self._is_failing = True
                if not was_failing:
                    log.warning("Requests are not being logged to %s: %s.", self._folder, error.strerror)
            return not self._is_failing

    def _append(self, now: datetime, lines: bytes) -> None:
        self._folder.mkdir(0o700, parents=True, exist_ok=True)
        flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND | os.O_NOFOLLOW
        with open(os.open(self._folder / f"{now:%Y-%m-%d}.jsonl", flags, 0o600), "ab") as file:
            os.fchmod(file.fileno(), 0o600)
            file.write(lines)
