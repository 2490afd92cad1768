"""Fills the page's template from a run's folder and the versions' manifests."""

from __future__ import annotations

import json
from datetime import datetime
from pathlib import Path
from typing import Any

from markupsafe import Markup

from components.serving_folder import DETAILS, SUSPECT_LABELS, ServingFolder
from pipeline.console import printable
from preprocessing.places import replacing

PAGE, FIGURES = "report.html", "report.json"
_SHOWN_CONFUSIONS = 10


def write_report(serving: ServingFolder, run: str) -> None:
    """A run that the data gate stopped has no figures, and one of release 0.1 no details."""
    import jinja2

    from pipeline.report.pictures import draw

    folder = serving.run_folder(run)
    decision = (
        json.loads((folder / FIGURES).read_bytes()) if (folder / FIGURES).exists() else serving.decision()
    )
    assert decision is not None
    details = json.loads((folder / DETAILS).read_bytes()) if (folder / DETAILS).exists() else {}
    versions = [serving.manifest(number) for number in serving.versions()]
    live = next(
        (one for one in versions if one["version"] == decision.get("gate", {}).get("live_version")), None
    )
    for one in decision.get("gate", {}).get("slices", ()):
        one["change"] = one["score"] - one["reference"]
    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: printable(value) if type(value) is str else value,
    )
    templates.filters |= {
        "label": _label,
        "number": _number,
        "share": _share,
        "count": "{:,}".format,
        "basename": lambda path: Path(path).name,
    }
    page = templates.get_template("page.html.jinja").render(
        run=decision,
        time=datetime.strptime(run[:15], "%Y%m%dT%H%M%S").strftime("%Y-%m-%d %H:%M UTC"),
        details=details,
        confusions=[one for one in details.get("confusion", ()) if one[0] != one[1]][:_SHOWN_CONFUSIONS],
        versions=versions,
        live=live,
        pictures=draw(decision, details, versions, live),
        suspects_file=SUSPECT_LABELS,
    )
    with replacing(folder / PAGE) as file:
        file.write(page.lstrip().encode())


def _label(name: str | None) -> Markup:
    """A long name may break after an underscore."""
    return Markup("_<wbr>").join(printable(name or "(nothing)").split("_"))


def _number(value: Any) -> str:
    if not isinstance(value, int | float):
        return "–"
    return f"{value:.3f}" if abs(value) < 1000 else f"{value:,.0f}"


def _share(value: Any) -> str:
    return f"{value:.1%}" if isinstance(value, int | float) else "–"
