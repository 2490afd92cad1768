"""Converts the content of tokenizer.json to version 1.0 of its format.

`tokenizers` 1.x reads both versions and writes 2.0, which transformers 5 cannot read.
"""

from typing import Any

type JsonObject = dict[str, Any]

_BYTE_LEVEL_PATTERN = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"


def to_version_1(tokenizer_json: JsonObject) -> JsonObject:
    """Returns the version 1.0 form. Unsupported steps are left unconverted, and are rejected later."""
    if tokenizer_json.get("version") != "2.0":
        return tokenizer_json
    result = _without(tokenizer_json, "piece_normalizer", "role_to_token")
    model = tokenizer_json["model"]
    tokens = {token_id: token for token, token_id in token_ids(model).items()}
    tokens |= {token["id"]: token["content"] for token in tokenizer_json["added_tokens"]}
    return result | {
        "version": "1.0",
        "added_tokens": [_without(token, "control") for token in tokenizer_json["added_tokens"]],
        "normalizer": _convert_normalizer(tokenizer_json["normalizer"]),
        "pre_tokenizer": _convert_pre_tokenizer(tokenizer_json),
        "post_processor": _convert_post_processor(tokenizer_json["post_processor"], tokens),
        "model": _without(model, "byte_level"),
    }


def token_ids(model: JsonObject) -> dict[str, int]:
    vocabulary = model.get("vocab", {})
    if isinstance(vocabulary, dict):
        return dict(vocabulary)
    return {token: index for index, (token, _) in enumerate(vocabulary)}


def _without(mapping: JsonObject, *names: str) -> JsonObject:
    return {name: value for name, value in mapping.items() if name not in names}


def _convert_normalizer(step: Any) -> Any:
    match step:
        case {"normalizers": steps}:
            return {**step, "normalizers": list(map(_convert_normalizer, steps))}
        case {"pattern": {"Regex": {"pattern": pattern}}}:
            return {**step, "pattern": {"Regex": pattern}}
    return step


def _convert_pre_tokenizer(tokenizer_json: JsonObject) -> Any:
    piece_normalizer: Any = tokenizer_json.get("piece_normalizer")
    match piece_normalizer, tokenizer_json["pre_tokenizer"]:
        case None | {"type": "PrefixSpace"} as prefix, {"pattern": {"Regex": {"pattern": pattern}}} if (
            pattern == _BYTE_LEVEL_PATTERN and tokenizer_json["model"].get("byte_level")
        ):
            return {"type": "ByteLevel", "add_prefix_space": prefix is not None, "trim_offsets": True}
        case {"type": "Metaspace", "replacement": marker} as metaspace, {"pattern": {"String": split}} if (
            marker == split
        ):
            steps = [{"type": "WhitespaceSplit"}] * (metaspace["whitespace_match"] == "any_unicode")
            steps.append({"type": "Metaspace", "replacement": marker, "prepend_scheme": metaspace["prepend"]})
            return {"type": "Sequence", "pretokenizers": steps}
        case None, step:
            return step
    return piece_normalizer


def _convert_post_processor(processor: JsonObject | None, tokens: dict[int, str]) -> JsonObject | None:
    if not processor:
        return None
    result: JsonObject = {"type": "TemplateProcessing", "single": [], "pair": [], "special_tokens": {}}
    for kind in ("single", "pair"):
        for item in processor[kind]:
            segment = {"type_id": item.get("type_id", 0)}
            if "seq" in item:
                result[kind].append({"Sequence": {"id": item["seq"]} | segment})
            for token_id in item.get("ids", ()):
                token = tokens[token_id]
                result[kind].append({"SpecialToken": {"id": token} | segment})
                result["special_tokens"][token] = {"id": token, "ids": [token_id], "tokens": [token]}
    return result
