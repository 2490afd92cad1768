"""Splits a text file into lines, numbered as in an editor."""

import codecs
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from common.errors import InputError
from preprocessing.reading.files import decode

_BLOCK_BYTES = 2**22


class Lines(Sequence[str]):
    """A file's lines, decoded on access, because Python strings can take four times the file's size.

    Unlike `str.splitlines`, this does not split at U+0085 and the other Unicode line separators.
    """

    def __init__(self, path: str, content: bytes, encoding: str | None) -> None:
        if encoding:
            content = decode(path, content, encoding).encode()
        if _ends_lines_with_carriage_returns(content):
            content = re.sub(rb"\r+\n", b"\n", content).replace(b"\r", b"\n")
        start = len(codecs.BOM_UTF8) * content.startswith(codecs.BOM_UTF8)
        ends: list[np.ndarray] = [np.array([start - 1])]
        while start < len(content):
            block = content[start : content.find(b"\n", start + _BLOCK_BYTES) + 1 or None]
            decode(path, block, None, first_line=sum(map(len, ends)))  # Only to report invalid bytes.
            ends.append(start + np.flatnonzero(np.frombuffer(block, np.uint8) == ord("\n")))
            start += len(block)
        if b"\0\0" in content[:20] or content[:1000].count(0) > len(content[:1000]) / 10:
            raise InputError(
                f"{path}, line 1: the file is full of zero bytes, so it is not text in the expected "
                "encoding. If it is text, name the encoding, as in --set encoding=utf-16-le."
            )
        self._content, self._ends = content, np.concatenate([*ends, [len(content)]]).data

    def __len__(self) -> int:
        return len(self._ends) - 1

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return [self[line] for line in range(len(self))[index]]
        line = self._content[self._ends[index] + 1 : self._ends[index + 1]].decode()
        # NUL serves as the separator of one-column files. Tokenizers would delete it anyway.
        return line.rstrip("\r").replace("\r", " ").replace("\0", "")


def _ends_lines_with_carriage_returns(content: bytes) -> bool:
    """Returns whether a lone CR ends a line in this file. If not, a lone CR is part of a text."""
    lone_count = content.count(b"\r") - content.count(b"\r\n") - content.count(b"\r\r\n")
    ends_first_line = re.match(rb"[^\r\n]*+\r(?!\r*\n)", content) is not None
    return lone_count > 0 and (lone_count > content.count(b"\n") or ends_first_line)
