"""The lines of a text file, numbered as an editor numbers them."""

from __future__ import annotations

import codecs
import re
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from common.errors import InputError
from preprocessing.reading.files import decode

_BLOCK_BYTES = 2**22


class Lines(Sequence[str]):
    """Decodes lines when they are asked for, since Python strings can take four times the file's size.

    Unlike in `str.splitlines`, U+0085 and its kind stay in the text.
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
            decode(path, block, None, first_line=sum(map(len, ends)))
            ends.append(start + np.flatnonzero(np.frombuffer(block, np.uint8) == ord("\n")))
            start += len(block)
        if b"\0\0" in content[:20] or content[:1000].count(0) > len(content[:1000]) / 10:
            raise InputError(
                f"{path}, line 1: this is full of zero bytes, so it is not text in the expected encoding. If "
                "it is text, name the encoding, as in --set encoding=utf-16-le."
            )
        self._content, self._ends = content, np.concatenate([*ends, [len(content)]]).data

    def __len__(self) -> int:
        return len(self._ends) - 1

    def __iter__(self) -> Iterator[str]:
        return map(self.__getitem__, range(len(self)))

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return [self[line] for line in range(len(self))[index]]
        line = self._content[self._ends[index] + 1 : self._ends[index + 1]].decode()
        # NUL is the separator of a file with one column, and tokenizers delete it anyway.
        return line.rstrip("\r").replace("\r", " ").replace("\0", "")


def _ends_lines_with_carriage_returns(content: bytes) -> bool:
    """In any other file, a carriage return with no line feed after it is part of a text."""
    pairs = content.count(b"\r\n")
    lone = content.count(b"\r") - pairs - content.count(b"\r\r\n")
    first = re.search(rb"\r*\n|\r", content)
    return lone > 0 and (lone > content.count(b"\n") or (first is not None and first[0] == b"\r"))
