"""Placeholders in a compiled spec, such as `@survey.data@`, for values that the Survey step computes."""

import re
from collections.abc import Mapping


def placeholder(name: str) -> str:
    return f"@survey.{name}@"


def fill_placeholders(text: str, survey: Mapping[str, str]) -> str:
    return re.sub(r"@survey\.(\w+)@", lambda match: survey[match[1]], text)
