"""The names of the features that travel between steps and into the signatures."""

from __future__ import annotations

TEXTS = ("text", "text_pair")
LABEL = "label"
# A row's place in its split. Beam keeps no order, and seeded training needs one.
ROW = "row"
# The hash of a row's normalised text, by which a later run knows what a model was trained on.
KEY = "key"
# The hash that a row shares with its near copies.
NEAR_COPY_KEY = "near_copy_key"
# What is known of a row apart from its text.
INDEX_COLUMNS = ("file", "line", LABEL, KEY, NEAR_COPY_KEY)
# Comes before the name of each column by which the gate slices.
SLICE_PREFIX = "slice:"
# A word, for the baseline and for explanations. In Chinese and Japanese each character counts as one.
UNSPACED_LETTERS = "\u3040-\u30ff\u3400-\u9fff"
# The vowel signs of South and Southeast Asian scripts, and loose accents, are not among `\w`.
_LETTER = rf"(?:[^\W{UNSPACED_LETTERS}]|[\u0300-\u036f\u0900-\u0eff])"
WORD = rf"[{UNSPACED_LETTERS}]|{_LETTER}+(?:['’]{_LETTER}+)*"
# The bands in which each version counts its rows' tokens.
LENGTH_EDGES = (8, 16, 32, 64, 128, 256, 512)
LENGTH_NAMES = (*(f"up to {edge}" for edge in LENGTH_EDGES), f"over {LENGTH_EDGES[-1]}")
