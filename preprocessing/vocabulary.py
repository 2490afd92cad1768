"""A checkpoint's WordPiece vocabulary and the rules for reading text with it."""

from __future__ import annotations

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from preprocessing.errors import InputError

FILES = ("tokenizer.json", "tokenizer_config.json", "vocab.txt", "added_tokens.json")
_SPECIAL_TOKENS = {"unk_token": "[UNK]", "cls_token": "[CLS]", "sep_token": "[SEP]", "pad_token": "[PAD]"}
_TOKENIZER_CLASSES = (
    None,
    "BertTokenizer",
    "BertTokenizerFast",
    "PreTrainedTokenizerFast",
    "TokenizersBackend",
)


@dataclass(frozen=True)
class Vocabulary:
    tokens: tuple[str, ...]
    unknown_id: int
    start_id: int
    separator_id: int
    padding_id: int
    lower_case: bool
    strip_accents: bool
    split_ideographs: bool = True
    clean_text: bool = True
    continuation_prefix: str = "##"
    longest_word: int = 100


def read_vocabulary(folder: Path) -> Vocabulary:
    """As in transformers, tokenizer_config.json has the last word over tokenizer.json."""
    config = _read_json(folder / "tokenizer_config.json")
    description = _read_json(folder / "tokenizer.json")
    _require_bert_tokenizer(folder, config, description)
    model, normalizer = description.get("model", {}), description.get("normalizer", {})
    if description:
        ids: dict[str, int] = model["vocab"]
    elif (folder / "vocab.txt").exists():
        lines = (folder / "vocab.txt").read_bytes().decode().removesuffix("\n").split("\n")
        ids = {line.rstrip(): index for index, line in enumerate(lines)}
    else:
        raise InputError(f"The encoder in {folder} has neither tokenizer.json nor vocab.txt.")

    added = [token["content"] for token in description.get("added_tokens", []) if not token["special"]]
    added += [token for token in _read_json(folder / "added_tokens.json") if token not in ids]
    if added:
        raise InputError(
            f"The encoder in {folder} adds whole tokens to its vocabulary ({', '.join(added[:3])}), "
            "which Bertline's tokenizer cannot match. Use a checkpoint without added tokens."
        )

    tokens = [""] * (max(ids.values()) + 1)
    for token, index in ids.items():
        tokens[index] = token
    special = {role: config.get(role) or default for role, default in _SPECIAL_TOKENS.items()}
    special = {
        role: token["content"] if isinstance(token, dict) else token for role, token in special.items()
    }
    if missing := [token for token in special.values() if token not in ids]:
        raise InputError(f"The vocabulary in {folder} lacks {', '.join(missing)}.")

    # Where no file states the casing, a vocabulary with capitals in its words is a cased one.
    cased = any(token != token.lower() for token in ids if token.isascii() and token.isalpha())
    lower_case = config.get("do_lower_case", normalizer.get("lowercase", not cased))
    strip_accents = config.get("strip_accents", normalizer.get("strip_accents"))
    return Vocabulary(
        tokens=tuple(tokens),
        unknown_id=ids[special["unk_token"]],
        start_id=ids[special["cls_token"]],
        separator_id=ids[special["sep_token"]],
        padding_id=ids[special["pad_token"]],
        lower_case=lower_case,
        strip_accents=lower_case if strip_accents is None else strip_accents,
        split_ideographs=config.get("tokenize_chinese_chars", normalizer.get("handle_chinese_chars", True)),
        clean_text=normalizer.get("clean_text", True),
        continuation_prefix=model.get("continuing_subword_prefix", "##"),
        longest_word=model.get("max_input_chars_per_word", 100),
    )


def _read_json(path: Path) -> dict[str, Any]:
    try:
        return json.loads(path.read_bytes()) if path.exists() else {}
    except ValueError as error:
        raise InputError(f"{path} is not valid JSON: {error}") from error


def _require_bert_tokenizer(folder: Path, config: dict[str, Any], description: dict[str, Any]) -> None:
    found = [config["tokenizer_class"]] if config.get("tokenizer_class") not in _TOKENIZER_CLASSES else []
    found += [setting for setting in ("never_split",) if config.get(setting)]
    if config.get("do_basic_tokenize") is False:
        found.append("do_basic_tokenize=false")
    if description:
        stages = {"model": "WordPiece", "normalizer": "BertNormalizer", "pre_tokenizer": "BertPreTokenizer"}
        for stage, expected in stages.items():
            # Old files leave the model's type out, and mean WordPiece.
            kind = (description.get(stage) or {"type": "none"}).get("type", expected)
            if kind != expected:
                found.append(f"{stage} {kind}")
    if found:
        raise InputError(
            f"The encoder in {folder} tokenizes with {', '.join(found)}. "
            "Bertline supports BERT's own WordPiece tokenizer only."
        )
