"""Column names: how they are compared, and which ones say what a column holds."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Iterable, Sequence

TEXT_NAMES = frozenset(
    {"text", "texts", "sentence", "phrase", "review", "comment", "message", "tweet", "content", "body"}
    | {"utterance", "query", "question", "description", "document", "feedback", "headline"}
    | {"comment text", "review text", "tweet text", "message text", "full text"}
)
LABEL_NAMES = frozenset(
    {"label", "labels", "class", "category", "intent", "sentiment", "target", "topic", "tag", "emotion"}
    | {"polarity", "rating", "gold label"}
)
PAIR_NAMES = (
    ("text", "text pair"),
    ("text a", "text b"),
    ("text1", "text2"),
    ("sentence1", "sentence2"),
    ("sentence a", "sentence b"),
    ("question1", "question2"),
    ("premise", "hypothesis"),
    ("#1 string", "#2 string"),
)
_USUAL_NAMES = TEXT_NAMES | LABEL_NAMES | {name for pair in PAIR_NAMES for name in pair}


def name_key(name: str) -> str:
    """The same for names that differ in case, in spaces, or in an underscore for a space."""
    return " ".join(re.sub("[_\ufeff]", " ", unicodedata.normalize("NFKC", name)).casefold().split())


def header_evidence(cells: Iterable[str], wanted: Sequence[str]) -> int:
    """1 for each usual column name among the cells and 2 for each name that the user gave."""
    keys = {name_key(cell) for cell in cells if len(cell) < 500}
    given = {name_key(name) for name in wanted if not name.strip().isdecimal()}
    return 2 * len(keys & given) + len(keys & _USUAL_NAMES - given)
