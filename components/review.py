"""Produces what only the report needs: the baseline's predictions, the details and the suspect labels."""

import contextlib
import functools
import traceback
from collections.abc import Iterator

from common.progress import log
from components import artifacts
from evaluation.comparison import Comparison
from evaluation.model_outputs import ModelOutputs
from evaluation.review import ReportContents
from evaluation.tfidf_baseline import MAX_BASELINE_ROWS, has_baseline, tfidf_predictions
from models.inference.decoders import Predictions
from preprocessing.datasets.sampling import sample_rows
from registry.records import JobProfile
from registry.serving_folder import DETAILS, SUSPECT_LABELS
from registry.versions import SUSPECTS


def baseline_predictions(examples: str, profile: JobProfile, comparison: Comparison) -> Predictions | None:
    if has_baseline(comparison.task):
        with _tolerating_errors("baseline"):
            names, sizes = profile.data.text_features, profile.data.rows
            train, validation = (
                artifacts.read_rows(examples, split, names, sample_rows(sizes[split], MAX_BASELINE_ROWS))
                for split in ("train", "validation")
            )
            return tfidf_predictions(comparison.task, train, validation, comparison.rows)
    return None


def write_review(folder: str, examples: str, model: str, profile: JobProfile, outputs: ModelOutputs) -> None:
    artifacts.write_json(folder, DETAILS, {})
    with _tolerating_errors("details"):
        read_rows = functools.partial(artifacts.read_rows, examples)
        review = ReportContents(outputs.comparison, profile, artifacts.read_json(model, SUSPECTS), read_rows)
        if table := review.suspect_labels_csv():
            artifacts.write(folder, SUSPECT_LABELS, table.encode())
        artifacts.write_json(folder, DETAILS, review.details(outputs.baseline))


@contextlib.contextmanager
def _tolerating_errors(part: str) -> Iterator[None]:
    """Logs any error and continues, so that a broken report cannot keep a good model from being pushed."""
    try:
        yield
    except Exception as error:
        traceback.print_exception(error)
        log.warning("The report will lack its %s (%s); the log says why.", part, type(error).__name__)
