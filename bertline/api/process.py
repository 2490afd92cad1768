"""Starts the `bertline` command, relays its messages, and turns its failures into exceptions."""

import contextlib
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Sequence
from typing import IO, cast

_ERROR_PREFIX = "bertline: "
_BAD_INPUT_STATUS = 2
_GRACE_SECONDS, _STOP_SECONDS = 2, 30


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
            # Both sides then use the same encoding, although their versions of Python have other defaults.
            env=os.environ | {"PYTHONUTF8": str(sys.flags.utf8_mode)},
            errors="replace",
            start_new_session=own_session,
        )
        self._own_session = own_session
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
        try:
            # An interrupt may have reached it already, and a second signal would cut its clean-up short.
            self._process.wait(0 if self._own_session else _GRACE_SECONDS)
        except subprocess.TimeoutExpired:
            self._process.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(_STOP_SECONDS)
        finally:
            self._process.kill()
        self._process.wait()
        self.stdout.close()
        with contextlib.suppress(BrokenPipeError):
            self.stdin.close()

    def error(self) -> BertlineError:
        """Returns the exception for a process that has failed, with the message that it printed."""
        with contextlib.suppress(BrokenPipeError):
            self.stdin.close()
        status = self.wait()
        if status == -signal.SIGKILL:
            return BertlineError("The bertline process was killed, perhaps for lack of memory.")
        message = "".join(self._error_lines).removeprefix(_ERROR_PREFIX).strip()
        kind = InputError if status == _BAD_INPUT_STATUS else BertlineError
        return kind(message or f"The bertline process ended with status {status}, and without a result.")

    def _relay_messages(self) -> None:
        # A notebook shows what is written to sys.stderr, but not what a child process writes to the terminal.
        with cast(IO[str], self._process.stderr) as lines:
            for line in lines:
                if self._error_lines or line.startswith(_ERROR_PREFIX):
                    self._error_lines.append(line)
                with contextlib.suppress(OSError, ValueError):  # a closed stream must not end the run
                    print(line, end="", file=sys.stderr, flush=True)
