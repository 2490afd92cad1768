"""The logger for messages and progress. The local runner displays its records; a cluster stores them."""

import logging

log = logging.getLogger("bertline")


def progress(activity: str, done: int, total: int) -> None:
    log.debug("%s: %d of %d", activity, done, total, extra={"progress": (activity, done, total)})
