"""Hashes of a run's inputs. This module avoids TensorFlow, so an unchanged run is detected quickly."""

import hashlib
import importlib.metadata
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

CODE_ROOT = Path(__file__).resolve().parent.parent
_PACKAGES = ("pipeline", "components", "evaluation", "models", "registry", "preprocessing", "common")
# Folders and modules of those packages that cannot change a model or the gate's verdict on it. Editing them
# must not retrain a model. Code that is not listed here is hashed, which is the safe default.
_EXCLUDED = (
    # Terminal output and reports
    "common/console.py",
    "common/progress.py",
    "common/spreadsheet.py",
    "components/review.py",
    "evaluation/details.py",
    "evaluation/model_card.py",
    "evaluation/review.py",
    "evaluation/tfidf_baseline.py",
    "pipeline/report",
    # Submitting, scheduling and concluding runs
    "pipeline/kubeflow/checks.py",
    "pipeline/kubeflow/kfp.py",
    "pipeline/kubeflow/service.py",
    "pipeline/local/workspace.py",
    "pipeline/outcome.py",
    "pipeline/privacy.py",
    "pipeline/scheduling",
    # The `doctor`, `export` and `predict` commands
    "models/export/huggingface.py",
    "models/export/parity.py",
    "models/inference/explanation.py",
    "models/toy_jobs.py",
    "pipeline/beam/bulk_predict.py",
)
_LIBRARIES = ("tfx", "tensorflow", "tensorflow-text", "tokenizers")


def digest_of(*values: Any) -> str:
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()


def code_digest() -> str:
    """Returns a hash of the source code and library versions that can change a model or its verdict."""
    excluded = {CODE_ROOT / name for name in _EXCLUDED}
    sources = [
        path.read_text("utf-8")
        for package in _PACKAGES
        for path in sorted((CODE_ROOT / package).rglob("*.py"))
        if excluded.isdisjoint([path, *path.parents])
    ]
    return digest_of(sources, [importlib.metadata.version(library) for library in _LIBRARIES])


def files_digest(files: Iterable[tuple[str, str, str]]) -> str:
    """Returns a hash of each data file's (path, role, content hash) and of `code_digest`."""
    return digest_of(sorted(files), code_digest())
