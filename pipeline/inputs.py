"""Looks at everything outside the pipeline that a run reads, before TFX is even imported."""

from __future__ import annotations

import hashlib
import uuid
from dataclasses import dataclass
from pathlib import Path

from components.digests import digest_of, files_digest
from components.must_pass import read_must_pass
from components.serving_folder import ServingFolder
from models.checkpoint import open_checkpoint, open_teacher
from pipeline.settings import Settings
from preprocessing.errors import InputError
from preprocessing.places import place
from preprocessing.reading.files import read_bytes
from preprocessing.reading.sources import find_sources
from preprocessing.settings import DataSettings

_OUTPUTS = ("runs", "pipeline", "serving", "checkpoints", "tuning")


@dataclass(frozen=True)
class Inputs:
    """Digests of content, never of times. TFX's cache sees a step's settings, but not the files they name."""

    data: str  # and the code, since every later step follows from the data
    encoder: str
    must_pass: str
    live: str
    everything: str  # that decides the outcome, which the live version alone must not reopen
    data_bytes: int


def survey(settings: Settings) -> Inputs:
    data = settings.section(DataSettings)
    files, data_bytes = [], 0
    # What a query returns cannot be known without running it.
    for source in [] if data.query else find_sources(data):
        if any(Path(source.path).is_relative_to(Path(settings.out, name)) for name in _OUTPUTS):
            raise InputError(
                f"--data takes in {source.path}, which a run writes. Keep --out outside the data's folder."
            )
        if source.role != "test" and source.path == settings.must_pass:
            raise InputError(
                f"must_pass: {source.path} would be trained on. Move it out of the data's folder."
            )
        content = read_bytes(source.path)
        files.append((source.path, source.role, hashlib.sha256(content).hexdigest()))
        data_bytes += len(content)
    data_digest = uuid.uuid4().hex if data.query else files_digest(files)
    serving = ServingFolder(settings.out)
    if settings.teacher and place(settings.teacher) in (serving.out, serving.path):
        raise InputError(
            "--teacher and --out are one folder, so each student would teach the next. Give two."
        )
    if settings.unlabelled_data and not settings.teacher:
        raise InputError("unlabelled_data is for a student to learn from a --teacher.")
    if settings.teacher:
        open_teacher(settings.teacher)
    names = dict.fromkeys(filter(None, (settings.encoder, settings.teacher)))
    encoder = digest_of([open_checkpoint(name).digest() for name in names])
    must_pass = (
        read_must_pass(settings.must_pass, data, settings.task).digest if settings.must_pass else "none"
    )
    live = serving.live()
    return Inputs(
        data=data_digest,
        encoder=encoder,
        must_pass=must_pass,
        live=digest_of(live and serving.manifest(live)),
        everything=digest_of(data_digest, encoder, must_pass, settings.recorded()),
        data_bytes=data_bytes,
    )
