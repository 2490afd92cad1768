"""`bertline purge`: removes the stored copies of rows that have left the data."""

from __future__ import annotations

import argparse
import contextlib
import csv
import io
import json
import tempfile
from pathlib import Path
from typing import Any, get_args

import numpy as np
import pyarrow as pa

from common import integrity
from common.console import Console
from common.errors import InputError
from common.integrity import DamagedFile
from common.spreadsheet import write_rows
from common.storage import StoragePath, children, remove, replacing
from pipeline.kubeflow.settings import Step
from pipeline.local.cache import TENSORBOARD_LOGS, ArtifactCache
from pipeline.local.workspace import locked
from pipeline.outcome import forget_checkpoints
from pipeline.report.page import PAGE, write_evaluation, write_report
from pipeline.settings import Settings, load_settings
from preprocessing.datasets.parsed_file import read_source
from preprocessing.features import KEY, TEXTS
from preprocessing.hashing import text_keys
from preprocessing.labels.by_task import label_reader_for
from preprocessing.reading.files import MAX_BYTES, beam_file_systems, is_remote
from preprocessing.reading.rows import counted
from preprocessing.reading.sources import Source, find_sources
from preprocessing.settings import DataSettings
from registry.serving_folder import DETAILS, RUN_NAME, SUSPECT_LABELS, ServingFolder
from registry.versions import TRAINED_ROWS, read_verified


def main(arguments: argparse.Namespace, console: Console) -> int:
    serving = ServingFolder(arguments.out)
    settings = _settings(serving, arguments)
    with console.temporary_log(), contextlib.ExitStack() as stack:
        if isinstance(serving.out, Path):
            for folder in filter(Path.exists, (serving.out, serving.out / "tuning")):
                stack.enter_context(locked(folder))
        present = _present_keys(serving, settings)
        summary = {
            "texts": len(present),
            "removed_artifacts": _remove_artifacts(serving.out),
            "removed_report_rows": _purge_reports(serving, present),
            "versions": _versions(serving, present),
        }
    console.result(json.dumps(summary) if arguments.json else _describe(summary))
    return 0


def _settings(serving: ServingFolder, arguments: argparse.Namespace) -> Settings:
    records = [serving.decision(), *serving.readable_manifests()]
    recorded: dict[str, Any] = next((one["settings"] for one in records if one and "settings" in one), {})
    given = {"data": arguments.data, "query": ""} if arguments.data else {}
    if not (recorded or (given and (serving.out / "runs").exists())):
        raise InputError(
            f"{arguments.out} has no record of a run's data. Name an output folder, and give --data."
        )
    # Rows that are unusable as labelled are still in the data.
    recorded = {
        name: value for name, value in recorded.items() if name in (*DataSettings.model_fields, "task")
    }
    recorded |= {"max_skipped_share": 1, "label_map": {}, "slices": (), "group": None}
    return load_settings(None, recorded | given, arguments.set)


def _present_keys(serving: ServingFolder, settings: Settings) -> np.ndarray:
    """Returns the hashes of the texts that a run would read now, and of weeks that the window has passed."""
    data, label_reader = settings.section(DataSettings), label_reader_for(settings.task)
    with tempfile.TemporaryDirectory() as staging:
        sources = {source.path: source for source in find_sources(data, settings.beam_options(), staging)}
        for manifest in serving.readable_manifests() if data.window else ():
            for path in (file["path"] for file in manifest["data"]["files"]):
                if path.startswith(f"{str(data.data).rstrip('/')}/") and _exists(path):
                    sources.setdefault(path, Source(path, "data"))
        keys = [read_source(source, data, label_reader).text_keys for source in sources.values()]
    return np.unique(np.concatenate(keys).view(np.int64))


def _exists(path: str) -> bool:
    if not is_remote(path):
        return Path(path).exists()
    with beam_file_systems(path) as file_systems:
        return file_systems.exists(path)


def _remove_artifacts(out: StoragePath) -> int:
    """Removes TFX's artifacts and the checkpoints. They are only a cache, and are made from whole splits."""
    forget_checkpoints(str(out), keep_newest=0)
    for search in (path for path in children(out / "tuning") if path.name.startswith("search-")):
        remove(search)
    if not isinstance(out, Path):
        folders = children(out / "pipeline")
        for folder in folders:
            remove(folder)
        return len(folders)
    cache, steps = ArtifactCache(out), get_args(Step)
    artifacts = [path for path in cache.artifacts(steps) if not cache.name(path).startswith(TENSORBOARD_LOGS)]
    for artifact in artifacts:
        cache.remove(artifact)
    cache.remove_temporary_files(steps)
    return len(artifacts)


def _purge_reports(serving: ServingFolder, present: np.ndarray) -> int:
    removed = 0
    for parent in (serving.out / "runs", serving.out / "evaluations", serving.out / "tuning" / "runs"):
        for folder in (path for path in children(parent) if RUN_NAME.fullmatch(path.name)):
            log = folder / "run.log"
            # An unexpected error may quote the row that caused it.
            if log.exists() and b"Traceback" in log.read_bytes():
                remove(log)
            suspects = _purge_suspects(folder / SUSPECT_LABELS, present)
            details, count = _purged_details(folder / DETAILS, present)
            removed += suspects + count
            if details is not None and not count:
                continue
            # The page goes first, so that a purge which is stopped here is completed by the next.
            for path in (path for path in (folder / PAGE, folder / DETAILS) if path.exists()):
                remove(path)
            if details:
                integrity.write_json(folder / DETAILS, details)
            with contextlib.suppress(DamagedFile):
                write_evaluation(folder) if parent.name == "evaluations" else write_report(
                    serving, folder.name
                )
    return removed


def _purged_details(path: StoragePath, present: np.ndarray) -> tuple[dict[str, Any] | None, int]:
    """Returns the details without the rows that have left, or None if they are damaged, and how many had."""
    if not path.exists():
        return {}, 0
    if (details := integrity.read_json_or_none(path)) is None:
        return None, 0
    removed = 0
    lists = [details[name]["rows"] for name in ("mistakes", "broken", "mended") if name in details]
    for rows in (*lists, details.get("suspects") or []):
        kept = [row for row, stays in zip(rows, _stay(rows, present), strict=True) if stays]
        removed, rows[:] = removed + len(rows) - len(kept), kept
    return details, removed


def _purge_suspects(path: StoragePath, present: np.ndarray) -> int:
    if not path.exists():
        return 0
    csv.field_size_limit(MAX_BYTES)
    reader = csv.DictReader(
        io.StringIO(path.read_bytes().decode(errors="replace").replace("\0", ""), newline=""), restval=""
    )
    rows = list(reader)
    # A text that looks like a formula was written with an apostrophe before it.
    bare = [{name: row[name].removeprefix("'") for name in TEXTS if name in row} for row in rows]
    stays = _stay(rows, present) | _stay(bare, present)
    if not stays.all():
        table = io.StringIO()
        write_rows(
            table,
            [reader.fieldnames or (), *(row.values() for row, one in zip(rows, stays, strict=True) if one)],
        )
        with replacing(path) as file:
            file.write(table.getvalue().encode())
    return int(np.sum(~stays))


def _stay(rows: list[dict[str, Any]], present: np.ndarray) -> np.ndarray:
    """Returns whether each row is still in the data. Reports of release 0.3 stored no hash with a row."""
    columns = [pa.array([row.get(name, "") for row in rows], pa.string()) for name in TEXTS]
    hashed = np.sum([text_keys(column) for column in columns], axis=0, dtype=np.uint64).view(np.int64)
    return np.isin([row.get(KEY, key) for row, key in zip(rows, hashed.tolist(), strict=True)], present)


def _versions(serving: ServingFolder, present: np.ndarray) -> list[dict[str, Any]]:
    """Returns the versions that learnt rows which have left. `rows` is None if that cannot be told."""
    found = []
    for number in serving.versions():
        try:
            read_verified(serving.folder(number), (TRAINED_ROWS,))
            trained = np.load(io.BytesIO((serving.folder(number) / TRAINED_ROWS).read_bytes()))
            rows = int(np.sum(~np.isin(trained, present)))
        except DamagedFile:
            rows = None
        if rows != 0:
            found.append({"version": number, "live": number == serving.live(), "rows": rows})
    return found


def _describe(summary: dict[str, Any]) -> str:
    lines = [
        f"The data now has {counted(summary['texts'], 'different text')}. Removed "
        f"{counted(summary['removed_artifacts'], 'cached artifact')}, and "
        f"{counted(summary['removed_report_rows'], 'row')} from reports."
    ]
    if not summary["versions"]:
        return f"{lines[0]}\nNo version was trained on rows that have left the data."
    lines.append("These versions hold no text, but their weights have learnt rows that have left the data:")
    for one in summary["versions"]:
        rows = "unknown, since its files are damaged" if one["rows"] is None else counted(one["rows"], "row")
        lines.append(f"  version {one['version']}{' (live)' * one['live']}: {rows}")
    return "\n".join(
        [*lines, "To be rid of them, run again without warm_start, and then delete their folders."]
    )
