"""Reads tokenizer.json, always into version 1.0 of its format.

`tokenizers` 1.x reads both versions and writes 2.0, which transformers 5 cannot read.
"""

from typing import Any

type Description = dict[str, Any]

_BYTE_LEVEL_PATTERN = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"


def in_version_1(description: Description) -> Description:
    """Converts the steps that Bertline supports. The others stay as they are, and are refused later."""
    if description.get("version") != "2.0":
        return description
    result = _without(description, "piece_normalizer", "role_to_token")
    model = description["model"]
    tokens = {number: token for token, number in token_ids(model).items()}
    tokens |= {token["id"]: token["content"] for token in description["added_tokens"]}
    return result | {
        "version": "1.0",
        "added_tokens": [_without(token, "control") for token in description["added_tokens"]],
        "normalizer": _normalizer(description["normalizer"]),
        "pre_tokenizer": _pre_tokenizer(description),
        "post_processor": _template(description["post_processor"], tokens),
        "model": _without(model, "byte_level"),
    }


def token_ids(model: Description) -> dict[str, int]:
    stored = model.get("vocab", {})
    return dict(stored) if isinstance(stored, dict) else {token: n for n, (token, _) in enumerate(stored)}


def _without(mapping: Description, *names: str) -> Description:
    return {name: value for name, value in mapping.items() if name not in names}


def _normalizer(step: Any) -> Any:
    match step:
        case {"normalizers": steps}:
            return {**step, "normalizers": list(map(_normalizer, steps))}
        case {"pattern": {"Regex": {"pattern": pattern}}}:
            return {**step, "pattern": {"Regex": pattern}}
    return step


def _pre_tokenizer(description: Description) -> Description | None:
    before: Any = description.get("piece_normalizer")
    match before, description["pre_tokenizer"]:
        case None | {"type": "PrefixSpace"} as prefix, {"pattern": {"Regex": {"pattern": pattern}}} if (
            pattern == _BYTE_LEVEL_PATTERN and description["model"].get("byte_level")
        ):
            return {"type": "ByteLevel", "add_prefix_space": prefix is not None, "trim_offsets": True}
        case {"type": "Metaspace", "replacement": mark} as spaces, {"pattern": {"String": split}} if (
            mark == split
        ):
            steps = [{"type": "WhitespaceSplit"}] * (spaces["whitespace_match"] == "any_unicode")
            steps.append({"type": "Metaspace", "replacement": mark, "prepend_scheme": spaces["prepend"]})
            return {"type": "Sequence", "pretokenizers": steps}
        case None, step:
            return step
    return before


def _template(processor: Description | None, tokens: dict[int, str]) -> Description | None:
    if not processor:
        return None
    result: Description = {"type": "TemplateProcessing", "single": [], "pair": [], "special_tokens": {}}
    for kind in ("single", "pair"):
        for item in processor[kind]:
            segment = {"type_id": item.get("type_id", 0)}
            if "seq" in item:
                result[kind].append({"Sequence": {"id": item["seq"]} | segment})
            for number in item.get("ids", ()):
                token = tokens[number]
                result[kind].append({"SpecialToken": {"id": token} | segment})
                result["special_tokens"][token] = {"id": token, "ids": [number], "tokens": [token]}
    return result
