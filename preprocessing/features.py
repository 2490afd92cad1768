"""The names of the features that pipeline steps exchange and that the serving signatures take."""

TEXT_COLUMNS = ("text", "text_pair")
LABEL = "label"
# A row's index in its split. Beam does not preserve order, and reproducible training needs it.
ROW = "row"
# The hash of a row's normalised text, which tells a later run what a model was trained on.
KEY = "key"
# The hash that a row shares with its near copies.
NEAR_COPY_KEY = "near_copy_key"
# The columns that describe a row without its text.
INDEX_COLUMNS = ("file", "line", LABEL, KEY, NEAR_COPY_KEY)
# The prefix of each column by which the gate slices its metrics.
SLICE_PREFIX = "slice:"
# Chinese and Japanese characters. They are written without spaces, so each counts as a word.
UNSPACED_LETTERS = "\u3040-\u30ff\u3400-\u9fff"
# `\w` does not match combining accents or the vowel signs of South and Southeast Asian scripts.
_LETTER = rf"(?:[^\W{UNSPACED_LETTERS}]|[\u0300-\u036f\u0900-\u0eff])"
# Matches a word, for the TF-IDF baseline and for explanations.
WORD_PATTERN = rf"[{UNSPACED_LETTERS}]|{_LETTER}+(?:['’]{_LETTER}+)*"
# The bins of the histogram of row lengths, in tokens, that each model version stores.
LENGTH_EDGES = (8, 16, 32, 64, 128, 256, 512)
LENGTH_NAMES = (*(f"up to {edge}" for edge in LENGTH_EDGES), f"over {LENGTH_EDGES[-1]}")
# A text that will be truncated is read only this far. 512 words of 100 four-byte characters fit within it.
MAX_TOKENIZED_BYTES = 256 * 1024
