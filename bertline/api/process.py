"""Starts the `bertline` command, relays its messages, and turns its failures into exceptions."""

import contextlib
import subprocess
import sys
import threading
from collections.abc import Sequence
from typing import IO, cast

_ERROR_PREFIX = "bertline: "
_BAD_INPUT_STATUS = 2


class BertlineError(Exception):
    """A command failed. A rejected model is not a failure, but a result."""


class InputError(BertlineError, ValueError):
    """The settings or the data are not valid. The message gives the cause and the remedy."""


class Process:
    def __init__(self, arguments: Sequence[str], *, own_session: bool = False) -> None:
        """With `own_session`, an interrupt in a terminal or a notebook does not reach the process."""
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", "bertline", *arguments],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            errors="replace",
            start_new_session=own_session,
        )
        self.stdin = cast(IO[str], self._process.stdin)
        self.stdout = cast(IO[str], self._process.stdout)
        self._error_lines: list[str] = []
        self._relay = threading.Thread(target=self._relay_messages, daemon=True)
        self._relay.start()

    def is_running(self) -> bool:
        return self._process.poll() is None

    def wait(self) -> int:
        """Returns the exit status, once all messages have been relayed."""
        status = self._process.wait()
        self._relay.join()
        return status

    def stop(self) -> None:
        """Ends the process as Ctrl-C would, so that a run can be resumed."""
        self._process.terminate()
        self.wait()
        self.stdout.close()
        with contextlib.suppress(BrokenPipeError):
            self.stdin.close()

    def error(self) -> BertlineError:
        """Returns the exception for a process that has failed, with the message that it printed."""
        status = self.wait()
        message = "".join(self._error_lines).removeprefix(_ERROR_PREFIX).strip()
        kind = InputError if status == _BAD_INPUT_STATUS else BertlineError
        return kind(message or f"The bertline command ended with status {status}.")

    def _relay_messages(self) -> None:
        # A notebook shows what is written to sys.stderr, but not what a child process writes to the terminal.
        with cast(IO[str], self._process.stderr) as lines:
            for line in lines:
                if self._error_lines or line.startswith(_ERROR_PREFIX):
                    self._error_lines.append(line)
                print(line, end="", file=sys.stderr, flush=True)
