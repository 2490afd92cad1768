"""Writes the report's details and the suspect labels into Predict's output."""

import functools
import traceback

from common.progress import log
from components import artifacts
from evaluation.comparison import Comparison
from evaluation.review import ReportContents
from registry.records import JobProfile
from registry.serving_folder import DETAILS, SUSPECT_LABELS
from registry.versions import SUSPECTS


def write_review(folder: str, examples: str, model: str, profile: JobProfile, comparison: Comparison) -> None:
    try:
        read_rows = functools.partial(artifacts.read_rows, examples)
        review = ReportContents(comparison, profile, artifacts.read_json(model, SUSPECTS), read_rows)
        if table := review.suspect_labels_csv():
            artifacts.write_text(folder, SUSPECT_LABELS, table)
        artifacts.write_json(folder, DETAILS, review.details())
    # The gate needs none of this, and an error in the report must not cost an unattended run a good model.
    except Exception as error:
        traceback.print_exception(error)
        log.warning("The report will lack its details (%s); the log says why.", type(error).__name__)
        artifacts.write_json(folder, DETAILS, {})
