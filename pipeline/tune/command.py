"""The command itself: where a search is kept, and the settings file that it ends in."""

from __future__ import annotations

import argparse
import json
import os
import shlex
import time
from pathlib import Path
from typing import Any

import yaml

from components.digests import digest_of
from models.checkpoint import open_checkpoint
from models.settings import ModelSettings
from pipeline.console import Console
from pipeline.inputs import survey
from pipeline.settings import Settings, anchored, relative, settings_from
from pipeline.tune.budget import Budget, parse_duration
from pipeline.workspace import Workspace
from preprocessing.errors import InputError
from preprocessing.places import children, remove, replacing

_LARGER_ENCODERS = ("sentence-transformers/all-MiniLM-L12-v2", "google-bert/bert-base-uncased")


def main(arguments: argparse.Namespace, console: Console) -> int:
    started, seconds, settings = time.monotonic(), parse_duration(arguments.budget), settings_from(arguments)
    output = Path(arguments.output or Path(settings.out, "tuned.yaml")).absolute()
    if output.suffix.lower() not in (".yaml", ".yml") or output.is_dir():
        raise InputError(f"--output {output}: name a file that ends in .yaml.")
    if arguments.config and output.resolve() == Path(arguments.config).resolve():
        raise InputError(f"{output} is the settings file itself. Give --output another name.")
    if settings.warm_start:
        raise InputError("tune trains from the pretrained encoder, so leave out warm_start.")
    others = _other_encoders(settings, arguments.encoders)

    with Workspace(os.path.join(settings.out, "tuning")) as workspace:
        console.divert(workspace.log)
        # One search is kept. It goes on only if nothing that decides its figures has changed.
        named = [open_checkpoint(name).digest() for name in others if arguments.encoders]
        folder = workspace.out / f"search-{digest_of(survey(settings).everything, others, named)[:16]}"
        for old in children(workspace.out):
            if old.name.startswith("search-") and old != folder:
                remove(old)
        folder.mkdir(exist_ok=True)
        budget = Budget(seconds, started, folder / "seconds")
        from pipeline.tune.search import Search, describe

        found = Search(settings, others, folder, budget).run()
        _write(settings, found["settings"], output)
        budget.record()
    summary = found | {"output": str(output), "seconds": round(budget.spent(), 1)}
    console.result(json.dumps(summary) if arguments.json else _describe(summary, describe(found["settings"])))
    return 0


def _other_encoders(settings: Settings, named: list[str] | None) -> list[str]:
    """The larger ones read English, so they are tried only in place of the default."""
    if named is None:
        return (
            list(_LARGER_ENCODERS)
            if settings.encoder == ModelSettings().encoder and not settings.teacher
            else []
        )
    names = dict.fromkeys(anchored({"encoder": name}, Path.cwd())["encoder"] for name in named)
    return [name for name in names if name != settings.encoder]


def _write(settings: Settings, changes: dict[str, Any], output: Path) -> None:
    values = settings.model_dump(mode="json", exclude_unset=True, exclude={"force"}) | changes
    text = yaml.safe_dump(relative(values, output.parent), allow_unicode=True, sort_keys=False)
    try:
        with replacing(output) as file:
            file.write(f"# Written by `bertline tune`.\n{text}".encode())
    except OSError as error:
        raise InputError(
            f"--output {output}: cannot write there: {error.strerror}. The search is kept; give another."
        ) from error


def _describe(summary: dict[str, Any], changes: str) -> str:
    trials = summary["trials"]
    if not summary["default"]:
        outcome = "The budget ended before the given settings had been tried. A larger one goes on from here."
    elif not summary["settings"]:
        outcome = f"Nothing validated better than the given settings (loss {summary['default']['loss']:.4f})."
    else:
        losses = (summary[name]["loss"] for name in ("default", "best"))
        outcome = f"Best: {changes}. " + "The validation loss falls from {:.4f} to {:.4f}.".format(*losses)
    return (
        f"Trials: {trials['complete']} complete, {trials['pruned']} stopped early, "
        f"in {summary['seconds']:.0f} s.\n{outcome}\nNext: bertline run {shlex.quote(summary['output'])}"
    )
