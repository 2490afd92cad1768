"""A complete manifest with placeholder values, for code that needs a version but trains no model."""

from registry.records import Manifest

SCORES = {
    "rows": 10,
    "score": 1.0,
    "reference": 0.5,
    "disagreement": 0.5,
    "interval": [0.7, 1.0],
    "change_interval": [0.2, 0.8],
}
_MANIFEST = {
    "format_version": 1,
    "model_id": "model",
    "recipe": "recipe",
    "material": "rows",
    "task": "classification",
    "inputs": ["text"],
    "labels": [],
    "label_counts": {},
    "encoder": {"name": "encoder", "digest": "one"},
    "tokens": {
        "rows": 100,
        "max_length": 64,
        "median_length": 12,
        "truncated_share": 0.0,
        "unknown_share": 0.0,
        "unreadable_share": 0.0,
        "length_counts": [100],
        "vocabulary_counts": [5000, 5000],
    },
    "data": {
        "rows": {"train": 100},
        "labels": {},
        "columns": {"text": ["text"], "label": "label", "group": None},
        "files": [],
        "digest": "data",
        "notes": [],
    },
    "training": {
        "hardware": "CPU",
        "resumed_from_step": 0,
        "kept": "the frozen encoder",
        "validation": {},
        "epochs": 0,
        "learning_rate": None,
        "collapses": [],
        "examples_per_second": 1.0,
        "warm_started_from": None,
    },
    "gate": {
        "faults": [],
        "merits": [],
        "shortfall": 0.0,
        "forced": False,
        "notes": [],
        "live_version": None,
        "reference": "the majority class",
        "overall": SCORES,
        "slices": [],
    },
    "metrics": {},
    "settings": {},
    "withdrawn": {},
}


def toy_manifest(**changes):
    """A dict among the `changes` is merged into the placeholder's dict of that name."""
    merged = {
        key: _MANIFEST.get(key, {}) | value for key, value in changes.items() if isinstance(value, dict)
    }
    return Manifest(**_MANIFEST | changes | merged)
