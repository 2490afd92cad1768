"""How steps speak to the user: log records, which the local runner shows and a cluster simply keeps."""

import logging

log = logging.getLogger("bertline")


def progress(activity: str, done: int, total: int) -> None:
    log.debug("%s: %d of %d", activity, done, total, extra={"progress": (activity, done, total)})
