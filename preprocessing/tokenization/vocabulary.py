"""A checkpoint's vocabulary and the rules for reading text with it."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from common.errors import InputError
from preprocessing.tokenization.tokenizer_file import Description, in_version_1, token_ids

FILES = ("tokenizer.json", "tokenizer_config.json", "vocab.txt", "added_tokens.json")
# Each role's usual spellings: BERT's, then RoBERTa's.
_SPECIAL_TOKENS = {
    "unk": ("[UNK]", "<unk>"),
    "cls": ("[CLS]", "<s>"),
    "sep": ("[SEP]", "</s>"),
    "pad": ("[PAD]", "<pad>"),
    "mask": ("[MASK]", "<mask>"),
}
_TOKENIZER_CLASSES = ("Bert", "DistilBert", "Electra", "Albert", "Roberta", "XLMRoberta", "PreTrained")
_CHARACTER_NORMALIZERS = ("NFD", "NFKD", "StripAccents", "Lowercase")


@dataclass(frozen=True)
class Vocabulary:
    tokens: tuple[str, ...]
    unknown_id: int
    start_id: int
    separator_id: int
    padding_id: int
    mask_id: int | None = None
    model: Literal["wordpiece", "unigram", "bpe"] = "wordpiece"
    # How a pair is joined.
    separators: int = 1
    second_segment: int = 1

    # WordPiece
    lower_case: bool = False
    strip_accents: bool = False
    split_ideographs: bool = True
    clean_text: bool = True
    continuation_prefix: str = "##"
    longest_word: int = 100

    # Unigram and byte-level BPE. A token with no score is never made from text.
    scores: tuple[float | None, ...] = ()
    replacements: tuple[tuple[str, str], ...] = ()
    normalizers: tuple[str, ...] = ()
    character_map: str = ""  # SentencePiece's own, in base64
    prefix_space: bool = False

    @classmethod
    def from_json(cls, fields: Mapping[str, Any]) -> Vocabulary:
        def frozen(value: Any) -> Any:
            return tuple(map(frozen, value)) if isinstance(value, list) else value

        return cls(**{name: frozen(value) for name, value in fields.items()})


def read_vocabulary(folder: Path, listing: Path | None = None) -> Vocabulary:
    """`listing` is a file of one token a line, for a folder with no tokenizer.json.

    As in transformers, tokenizer_config.json has the last word over tokenizer.json.
    """
    config = _read_json(folder / "tokenizer_config.json")
    description = in_version_1(_read_json(folder / "tokenizer.json"))
    ids = _read_ids(folder, description, listing or folder / "vocab.txt")
    tokens = [""] * (max(ids.values()) + 1)
    for token, index in ids.items():
        tokens[index] = token

    special = {}
    for role, usual in _SPECIAL_TOKENS.items():
        token = config.get(f"{role}_token") or next((token for token in usual if token in ids), usual[0])
        token = token["content"] if isinstance(token, dict) else token
        if token in ids:
            special[role] = ids[token]
        elif role != "mask":
            raise InputError(f"The vocabulary in {folder} lacks {token}.")

    try:
        rules = _read_rules(config, description, ids)
    except _Unsupported as what:
        raise InputError(
            f"The encoder in {folder} tokenizes with {what}. Bertline supports BERT's WordPiece, "
            "SentencePiece's unigram model and RoBERTa's byte-level BPE."
        ) from None
    return Vocabulary(
        tuple(tokens),
        unknown_id=special["unk"],
        start_id=special["cls"],
        separator_id=special["sep"],
        padding_id=special["pad"],
        mask_id=special.get("mask"),
        **_pair_layout(description.get("post_processor") or {}),
        **rules,
    )


class _Unsupported(Exception):
    pass


def _read_ids(folder: Path, description: Description, listing: Path) -> dict[str, int]:
    if description:
        ids = token_ids(description["model"])
    elif listing.exists():
        lines = listing.read_bytes().decode().removesuffix("\n").split("\n")
        ids = {line.rstrip(): index for index, line in enumerate(lines)}
    else:
        raise InputError(
            f"The encoder in {folder} has neither tokenizer.json nor vocab.txt. Load its tokenizer with "
            "transformers and call save_pretrained, which writes the first."
        )
    listed = description.get("added_tokens", [])
    ids |= {token["content"]: token["id"] for token in listed if token["special"]}
    added = [token["content"] for token in listed if not token["special"]]
    added += [token for token in _read_json(folder / "added_tokens.json") if token not in ids]
    if added:
        raise InputError(
            f"The encoder in {folder} adds whole tokens to its vocabulary ({', '.join(added[:3])}), "
            "which Bertline's tokenizer cannot match. Use a checkpoint without added tokens."
        )
    if not ids:
        raise InputError(f"The vocabulary in {folder} is empty.")
    return ids


def _read_rules(config: Description, description: Description, ids: Mapping[str, int]) -> dict[str, Any]:
    name = config.get("tokenizer_class") or "TokenizersBackend"
    if name != "TokenizersBackend" and name.partition("Tokenizer")[0] not in _TOKENIZER_CLASSES:
        raise _Unsupported(name)
    model = description.get("model", {})
    # Old files leave the model's type out.
    kind = model.get("type") or (
        "BPE" if "merges" in model else "Unigram" if "unk_id" in model else "WordPiece"
    )
    readers = {"WordPiece": _wordpiece_rules, "Unigram": _unigram_rules, "BPE": _bpe_rules}
    if kind not in readers or model.get("byte_fallback") or model.get("ignore_merges"):
        raise _Unsupported(f"this kind of {kind} model")
    return readers[kind](config, description, ids)


def _wordpiece_rules(config: Description, description: Description, ids: Mapping[str, int]) -> dict[str, Any]:
    if config.get("never_split") or config.get("do_basic_tokenize") is False:
        raise _Unsupported("never_split or do_basic_tokenize=false")
    if description:
        _require(description, "normalizer", ["BertNormalizer"])
        _require(description, "pre_tokenizer", ["BertPreTokenizer"])
    model, normalizer = description.get("model", {}), description.get("normalizer", {})
    # Where no file states the casing, a vocabulary with capitals in its words is a cased one.
    cased = any(token != token.lower() for token in ids if token.isascii() and token.isalpha())
    lower_case = config.get("do_lower_case", normalizer.get("lowercase", not cased))
    strip_accents = config.get("strip_accents", normalizer.get("strip_accents"))
    return {
        "lower_case": lower_case,
        "strip_accents": lower_case if strip_accents is None else strip_accents,
        "split_ideographs": config.get(
            "tokenize_chinese_chars", normalizer.get("handle_chinese_chars", True)
        ),
        "clean_text": normalizer.get("clean_text", True),
        "continuation_prefix": model.get("continuing_subword_prefix", "##"),
        "longest_word": model.get("max_input_chars_per_word", 100),
    }


def _unigram_rules(config: Description, description: Description, ids: Mapping[str, int]) -> dict[str, Any]:
    _require(description, "pre_tokenizer", ["Metaspace"], ["WhitespaceSplit", "Metaspace"])
    marker = _steps(description, "pre_tokenizer")[-1]
    if marker.get("add_prefix_space") is False or marker.get("prepend_scheme") == "never":
        raise _Unsupported("no space before the first word")
    replacements: list[tuple[str, str]] = []
    normalizers: list[str] = []
    character_map = ""
    for step in _steps(description, "normalizer"):
        kind, pattern = step["type"], step.get("pattern", {})
        if kind == "Strip" or pattern.get("Regex") == " {2,}":
            continue  # SentencePiece tidies spaces itself
        if kind == "Precompiled" and not character_map:
            character_map = step["precompiled_charsmap"] or ""
        elif kind in _CHARACTER_NORMALIZERS and not character_map:
            normalizers.append(kind)
        elif len(pattern.get("String", "")) >= len(step.get("content", "?")) and not (
            normalizers or character_map
        ):
            replacements.append((pattern["String"], step["content"]))
        else:
            raise _Unsupported(f"the normalizer {kind}")
    reserved = {token["id"] for token in description.get("added_tokens", [])}
    scores = {ids[token]: score for token, score in description["model"]["vocab"]}
    return {
        "model": "unigram",
        "scores": tuple(None if n in reserved else scores.get(n) for n in range(max(ids.values()) + 1)),
        "replacements": tuple(replacements),
        "normalizers": tuple(normalizers),
        "character_map": character_map,
    }


def _bpe_rules(config: Description, description: Description, ids: Mapping[str, int]) -> dict[str, Any]:
    _require(description, "normalizer", [])
    _require(description, "pre_tokenizer", ["ByteLevel"])
    model, [splitter] = description["model"], _steps(description, "pre_tokenizer")
    if model.get("continuing_subword_prefix") or model.get("end_of_word_suffix"):
        raise _Unsupported("BPE that marks parts of words")
    if not splitter.get("use_regex", True):
        raise _Unsupported("BPE across words")
    # The earlier a merge, the higher the score of what it makes.
    scores = {index: 0.0 for token, index in ids.items() if len(token) == 1}
    for rank, merge in enumerate(model["merges"], 1):
        scores.setdefault(ids["".join(merge.split(" ") if isinstance(merge, str) else merge)], -float(rank))
    return {
        "model": "bpe",
        "scores": tuple(map(scores.get, range(max(ids.values()) + 1))),
        "prefix_space": config.get("add_prefix_space", splitter.get("add_prefix_space", False)),
    }


def _pair_layout(processor: Description) -> dict[str, Any]:
    if processor.get("type") == "RobertaProcessing":
        return {"separators": 2, "second_segment": 0}
    if template := processor.get("pair"):
        # Its other items are the start, the two texts and the last separator.
        return {"separators": len(template) - 4, "second_segment": template[-2]["Sequence"]["type_id"]}
    return {}


def _steps(description: Description, stage: str) -> list[Description]:
    step = description.get(stage)
    return step.get("normalizers", step.get("pretokenizers", [step])) if step else []


def _require(description: Description, stage: str, *allowed: list[str]) -> None:
    kinds = [step["type"] for step in _steps(description, stage)]
    if kinds not in allowed:
        raise _Unsupported(f"the {stage} {' and '.join(kinds) or 'none'}")


def _read_json(path: Path) -> Description:
    try:
        return json.loads(path.read_bytes()) if path.exists() else {}
    except ValueError as error:
        raise InputError(f"{path} is not valid JSON: {error}") from error
