"""`bertline models`: lists the versions in a serving folder, and the gate's last decision."""

import argparse
import json
from typing import Any

from common.console import Console
from common.errors import InputError
from evaluation.metric_names import describe_metrics
from registry.serving_folder import ServingFolder
from registry.versions import DamagedVersion, read_verified


def main(arguments: argparse.Namespace, console: Console) -> int:
    serving = ServingFolder(arguments.out)
    decision, live = serving.decision(), serving.live()
    if not decision and not live:
        raise InputError(f"{arguments.out} is not the output folder of a run that reached a decision.")
    withdrawn = serving.withdrawn()
    versions = [
        _version_summary(serving, number, withdrawn) | {"live": number == live}
        for number in serving.versions()[::-1]
    ]
    last_decision = decision.model_dump(include={"run", "status", "reasons"}) if decision else None
    listing = {"live": live, "versions": versions, "last_decision": last_decision}
    console.result(json.dumps(listing) if arguments.json else _describe(versions, last_decision))
    return 0


def _version_summary(serving: ServingFolder, number: int, withdrawn: dict[str, str]) -> dict[str, Any]:
    try:
        manifest = read_verified(serving.folder(number))
    except DamagedVersion as error:
        unknown = ("pushed", "metrics", "positive_class", "rows", "forced", "restored_from", "rolled_back")
        return {"version": number, "damaged": str(error), **dict.fromkeys(unknown)}
    return {
        "version": number,
        "damaged": None,
        "pushed": manifest.pushed,
        "metrics": manifest.metrics,
        "positive_class": manifest.positive_class,
        "rows": manifest.data.rows,
        "forced": manifest.gate.forced,
        "restored_from": manifest.restored_from,
        "rolled_back": manifest.model_id in withdrawn,
    }


def _describe(versions: list[dict[str, Any]], last_decision: dict[str, Any] | None) -> str:
    header = f"{'version':>7}  {'pushed (UTC)':16}  {'train rows':>10}  test metrics"
    lines = [header if versions else "No versions."]
    for version in versions:
        if version["damaged"]:
            state = "live, damaged" if version["live"] else "damaged"
            lines.append(f"{version['version']:7}  ({state})  {version['damaged']}")
            continue
        metrics = describe_metrics(version["metrics"], version["positive_class"])
        flags = [name.replace("_", " ") for name in ("live", "forced", "rolled_back") if version[name]]
        if version["restored_from"]:
            flags.append(f"restored from {version['restored_from']}")
        pushed = version["pushed"][:16].replace("T", " ")
        remark = f"  ({', '.join(flags)})" if flags else ""
        lines.append(f"{version['version']:7}  {pushed}  {version['rows']['train']:10,}  {metrics}{remark}")
    if last_decision:
        lines += ["", f"Last decision, in run {last_decision['run']}: {last_decision['status']}."]
        lines += [f"  {reason}" for reason in last_decision["reasons"]]
    return "\n".join(lines)
