"""Training on the several machines that TF_CONFIG names.

On each one the work happens in a process of its own: MultiWorkerMirroredStrategy must be TensorFlow's first
act, and TensorFlow aborts the whole process when a peer is lost. The chief sends the others the job, so they
need no files.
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
from typing import TYPE_CHECKING, Any, Literal

from common.errors import InputError, RunFailed
from common.progress import log
from models.cuda import preload_cusolver

if TYPE_CHECKING:
    from models.training.job import Job, JobFolders
    from models.training.recipe import TrainingResult

_DISMISS_SECONDS = 60
_PARTING_SECONDS = 10
_led = threading.Event()


def role() -> Literal["chief", "worker"] | None:
    """None on a machine that trains alone."""
    try:
        config = json.loads(os.environ.get("TF_CONFIG") or "{}")
        cluster = config.get("cluster", {})
        if sum(map(len, cluster.values())) < 2:
            return None
        kind, index = config["task"]["type"], int(config["task"]["index"])
        fits = set(cluster) <= {"chief", "worker"} and 0 <= index < len(cluster[kind])
    except (ValueError, KeyError, TypeError, AttributeError):
        fits = False
    if not fits:
        raise InputError(
            'TF_CONFIG must read like {"cluster": {"worker": ["a:2222", "b:2222"]}, "task": {"type": '
            '"worker", "index": 0}}. Its cluster may also have a "chief", and nothing else.'
        )
    return "chief" if index == 0 and (kind == "chief" or "chief" not in cluster) else "worker"


def lead(job: Job, records: JobFolders) -> TrainingResult:
    _led.set()
    log.info("waiting for the workers in TF_CONFIG")
    return _take_part(job, records)


def follow() -> bool:
    """Whether there was anything to train."""
    return _take_part(None, None)


@contextlib.contextmanager
def attended() -> Iterator[None]:
    """Sends the workers home if the chief ends, in any way but an interrupt, without having trained."""
    try:
        yield
    except KeyboardInterrupt:
        _led.set()
        raise
    finally:
        if role() and not _led.is_set():
            with contextlib.suppress(RunFailed):
                _take_part(None, None, _DISMISS_SECONDS)


def _take_part(job: Job | None, records: JobFolders | None, seconds: float | None = None) -> Any:
    processes = multiprocessing.get_context("spawn")
    ours, theirs = processes.Pipe()
    process = processes.Process(target=_work, args=(theirs,))
    process.start()
    theirs.close()
    try:
        ours.send((job, records))
        while ours.poll(seconds):
            message = ours.recv()
            if isinstance(message, logging.LogRecord):
                log.handle(message)
            elif isinstance(message, RunFailed):
                raise message
            else:
                process.join(_PARTING_SECONDS)
                return message
    except (EOFError, ConnectionError):
        pass
    finally:
        process.kill()
    raise RunFailed(
        "Training on several machines broke off: one of them failed, stopped or could not be reached. "
        "Start them all again, and it goes on from the last checkpoint."
    )


class _Forwarder(logging.handlers.QueueHandler):
    def enqueue(self, record: logging.LogRecord) -> None:
        self.queue.send(record)  # type: ignore[attr-defined]


def _work(parent: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=_die_with_parent, daemon=True).start()
    log.setLevel(logging.DEBUG)
    log.addHandler(_Forwarder(parent))  # type: ignore[arg-type]
    log.propagate = False
    own_job, records = parent.recv()
    preload_cusolver()

    import tensorflow as tf

    from models.hardware import from_chief

    strategy = tf.distribute.MultiWorkerMirroredStrategy()
    job = from_chief(strategy, lambda: own_job)
    try:
        trained = job and job.run(records, strategy)
    except RunFailed as error:
        parent.send(error)
        raise
    parent.send(trained if records else bool(job))
    # Nobody leaves until the chief has handed its result over.
    with contextlib.suppress(tf.errors.OpError):
        from_chief(strategy, lambda: None)
    os._exit(0)


def _die_with_parent() -> None:
    multiprocessing.parent_process().join()  # type: ignore[union-attr]
    os._exit(1)
