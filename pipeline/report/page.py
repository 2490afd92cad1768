"""Renders the report's template from a run's folder and the versions' manifests."""

import zlib
from collections.abc import Sequence
from datetime import datetime
from pathlib import Path
from typing import Any

from markupsafe import Markup

from common import integrity
from common.console import escape_control_characters
from common.integrity import DamagedFile
from common.progress import log
from common.storage import StoragePath, atomic_write
from evaluation.metric_names import describe_metric
from registry.records import Decision, Manifest, Report
from registry.serving_folder import DETAILS, REPORT_JSON, SUSPECT_LABELS, ServingFolder

PAGE = "report.html"
_SHOWN_CONFUSIONS = 10


def is_intact_page(path: StoragePath) -> bool:
    """Returns whether the page exists and matches its final checksum comment. Release 0.3 wrote none."""
    if not path.exists():
        return False
    content = path.read_bytes()
    page, end, rest = content.rpartition(b"</html>")
    return bool(end) and rest.strip() in (b"", _checksum_comment(page + end))


def write_report(serving: ServingFolder, run: str) -> None:
    """Writes a run's report. A run stopped by the data gate has no metrics, and release 0.1 no details."""
    folder = serving.run_folder(run)
    try:
        decision = Decision.read(folder / REPORT_JSON)
    except DamagedFile as error:
        last = serving.decision()
        if not last or last.run != run:
            raise DamagedFile(f"{error} This run's report cannot be rebuilt, so delete its folder.") from None
        decision = last
    versions, gate = list(serving.readable_manifests())[::-1], decision.gate
    live = next((manifest for manifest in versions if gate and manifest.version == gate.live_version), None)
    _render(folder, decision, versions, live)


def write_evaluation(folder: StoragePath) -> None:
    _render(folder, Report.read(folder / REPORT_JSON), [], None)


def _render(folder: StoragePath, report: Report, versions: Sequence[Manifest], live: Manifest | None) -> None:
    import jinja2

    from pipeline.report.charts import draw_charts

    details = integrity.read_json_or_none(folder / DETAILS)
    if details is None and (folder / DETAILS).exists():
        log.warning("%s is damaged, so the report lacks its details.", folder / DETAILS)
    details = details or {}

    def format_metric(name: str) -> str:
        return describe_metric(name, report.positive_class).replace(name, name.replace("_", " "), 1)

    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: escape_control_characters(value) if type(value) is str else value,
    )
    templates.filters |= {
        "label": _format_label,
        "number": _format_number,
        "metric": format_metric,
        "percent": _format_percent,
        "count": "{:,}".format,
        "basename": lambda path: Path(path).name,
    }
    page = templates.get_template("page.html.jinja").render(
        run=report,
        time=datetime.strptime(report.run[:15], "%Y%m%dT%H%M%S").strftime("%Y-%m-%d %H:%M UTC"),
        details=details,
        confusions=[cell for cell in details.get("confusion", ()) if cell[0] != cell[1]][:_SHOWN_CONFUSIONS],
        versions=versions,
        charts=draw_charts(report, details, versions, live),
        suspects_file=SUSPECT_LABELS,
    )
    content = page.strip().encode()
    with atomic_write(folder / PAGE) as file:
        file.write(content + b"\n" + _checksum_comment(content) + b"\n")


def _checksum_comment(page: bytes) -> bytes:
    return b"<!-- CRC-32 %08x -->" % zlib.crc32(page)


def _format_label(name: str | None) -> Markup:
    """Returns a class name as HTML that may wrap after each underscore."""
    return Markup("_<wbr>").join(escape_control_characters(name or "(nothing)").split("_"))


def _format_number(value: Any) -> str:
    if not isinstance(value, int | float):
        return "–"
    return f"{value:.3f}" if abs(value) < 1000 else f"{value:,.0f}"


def _format_percent(value: Any) -> str:
    return f"{value:.1%}" if isinstance(value, int | float) else "–"
