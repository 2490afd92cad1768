"""Training on several machines, which TF_CONFIG lists.

Each machine trains in a subprocess, because MultiWorkerMirroredStrategy must be created before any other
TensorFlow operation, and because TensorFlow aborts the process when it loses a peer. The chief sends the job
to the workers, so they do not need any files.
"""

from __future__ import annotations

import contextlib
import json
import logging
import logging.handlers
import multiprocessing
import os
import signal
import threading
from collections.abc import Iterator
from multiprocessing.connection import Connection
from typing import TYPE_CHECKING, Any, Literal, cast

from common.errors import InputError, RunFailed
from common.progress import log
from models.cuda import preload_libraries

if TYPE_CHECKING:
    from models.training.job import Job, JobPaths
    from models.training.recipe import TrainingResult

_RELEASE_TIMEOUT_SECONDS = 60
_EXIT_TIMEOUT_SECONDS = 10
_skip_release = threading.Event()


def role() -> Literal["chief", "worker"] | None:
    """Returns this machine's role, or None if it trains alone."""
    try:
        config = json.loads(os.environ.get("TF_CONFIG") or "{}")
        cluster = config.get("cluster", {})
        if sum(map(len, cluster.values())) < 2:
            return None
        kind, index = config["task"]["type"], int(config["task"]["index"])
        is_valid = set(cluster) <= {"chief", "worker"} and 0 <= index < len(cluster[kind])
    except (ValueError, KeyError, TypeError, AttributeError):
        is_valid = False
    if not is_valid:
        raise InputError(
            'TF_CONFIG must read like {"cluster": {"worker": ["a:2222", "b:2222"]}, "task": {"type": '
            '"worker", "index": 0}}. Its cluster may also have a "chief", and nothing else.'
        )
    return "chief" if index == 0 and (kind == "chief" or "chief" not in cluster) else "worker"


def run_as_chief(job: Job, folders: JobPaths) -> TrainingResult:
    """Runs the job as the chief, together with the workers."""
    _skip_release.set()
    log.info("waiting for the workers in TF_CONFIG")
    return cast("TrainingResult", _run_in_subprocess(job, folders))


def run_as_worker() -> bool:
    """Runs the chief's job as a worker. Returns whether the chief had anything to train."""
    return bool(_run_in_subprocess(None, None))


@contextlib.contextmanager
def releasing_workers() -> Iterator[None]:
    """Tells the waiting workers to exit if this block ends without training, except after an interrupt."""
    try:
        yield
    except KeyboardInterrupt:
        _skip_release.set()
        raise
    finally:
        if role() and not _skip_release.is_set():
            with contextlib.suppress(RunFailed):
                _run_in_subprocess(None, None, _RELEASE_TIMEOUT_SECONDS)


def _run_in_subprocess(job: Job | None, folders: JobPaths | None, timeout: float | None = None) -> Any:
    context = multiprocessing.get_context("spawn")
    connection, child_connection = context.Pipe()
    process = context.Process(target=_subprocess_main, args=(child_connection,))
    process.start()
    child_connection.close()
    try:
        connection.send((job, folders))
        while connection.poll(timeout):
            message = connection.recv()
            if isinstance(message, logging.LogRecord):
                log.handle(message)
            elif isinstance(message, RunFailed):
                raise message
            else:
                process.join(_EXIT_TIMEOUT_SECONDS)
                return message
    except (EOFError, ConnectionError):
        pass
    finally:
        process.kill()
    raise RunFailed(
        "Training on several machines was interrupted: one of them failed, stopped or could not be reached. "
        "Start them all again, and training resumes from the last checkpoint."
    )


class _LogForwarder(logging.handlers.QueueHandler):
    def enqueue(self, record: logging.LogRecord) -> None:
        self.queue.send(record)  # type: ignore[attr-defined]


def _subprocess_main(parent: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    log.setLevel(logging.DEBUG)
    log.addHandler(_LogForwarder(parent))  # type: ignore[arg-type]
    log.propagate = False
    local_job, folders = parent.recv()
    preload_libraries()

    import tensorflow as tf

    from models.hardware import from_chief

    strategy = tf.distribute.MultiWorkerMirroredStrategy()
    job = from_chief(strategy, lambda: local_job)
    try:
        result = job and job.run(folders, strategy)
    except RunFailed as error:
        parent.send(error)
        raise
    parent.send(result if folders else bool(job))
    # A barrier: no machine exits until the chief has sent the result to its parent process.
    with contextlib.suppress(tf.errors.OpError):
        from_chief(strategy, lambda: None)
    os._exit(0)


def _exit_with_parent() -> None:
    multiprocessing.parent_process().join()  # type: ignore[union-attr]
    os._exit(1)
