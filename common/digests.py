"""Digests of what a run depends on. Nothing here imports TensorFlow, so "nothing is new" is quick to see."""

from __future__ import annotations

import hashlib
import importlib.metadata
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

CODE_ROOT = Path(__file__).resolve().parent.parent
_PACKAGES = ("pipeline", "components", "evaluation", "models", "registry", "preprocessing", "common")
_LIBRARIES = ("tfx", "tensorflow", "tensorflow-text", "tokenizers")


def digest_of(*values: Any) -> str:
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()


def code_digest() -> str:
    sources = [
        path.read_text("utf-8")
        for package in _PACKAGES
        for path in sorted((CODE_ROOT / package).rglob("*.py"))
    ]
    return digest_of(sources, [importlib.metadata.version(library) for library in _LIBRARIES])


def files_digest(files: Iterable[tuple[str, str, str]]) -> str:
    """Of each data file's path, role and content digest, and of the code that reads them."""
    return digest_of(sorted(files), code_digest())
