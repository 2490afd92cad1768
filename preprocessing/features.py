"""The names of the features that travel between steps and into the signatures."""

from __future__ import annotations

TEXTS = ("text", "text_pair")
LABEL = "label"
# A row's place in its split. Beam keeps no order, and seeded training needs one.
ROW = "row"
# The hash of a row's normalised text, by which a later run knows what a model was trained on.
KEY = "key"
# Comes before the name of each column by which the gate slices.
SLICE_PREFIX = "slice:"
