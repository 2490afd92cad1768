"""`bertline report`: opens the report of the last run that reached a decision, or of an earlier run."""

import argparse
import tempfile
import webbrowser
from pathlib import Path

from common.console import Console
from common.errors import InputError
from pipeline.report.page import PAGE, is_intact_page, write_report
from registry.serving_folder import REPORT_JSON, ServingFolder

_LISTED_RUNS = 5


def main(arguments: argparse.Namespace, console: Console) -> int:
    serving = ServingFolder(arguments.out)
    # The last run may have been killed after recording its decision but before writing its report.
    last_decision = serving.decision()
    runs = [folder.name for folder in serving.runs() if (folder / REPORT_JSON).exists()]
    runs = sorted({*runs, last_decision.run} if last_decision else runs)
    if not runs:
        raise InputError(f"{arguments.out} is not the output folder of a run that reached a decision.")
    matching = [run for run in runs if run.startswith(arguments.run or "")]
    if not matching:
        raise InputError(
            f"No run's id begins with {arguments.run}. The latest are {', '.join(runs[-_LISTED_RUNS:])}."
        )
    page = serving.run_folder(matching[-1]) / PAGE
    if not is_intact_page(page):
        write_report(serving, matching[-1])
    console.result(str(page))
    if arguments.no_open:
        return 0
    if not isinstance(page, Path):
        with tempfile.NamedTemporaryFile(prefix="bertline-", suffix=".html", delete=False) as copy:
            copy.write(page.read_bytes())
        page = Path(copy.name)
    if not webbrowser.open(page.as_uri()):
        console.say("No browser opened. The report is a single file, which you can copy to another machine.")
    return 0
