"""The base class of the JSON objects that steps hand to each other and that an output folder stores.

Every field name is a stored key. A key that is added later needs a default, since older files must open too.
"""

import contextlib
from collections.abc import Mapping
from typing import Any, Self

import pydantic

from common import integrity
from common.storage import StoragePath


class Record(pydantic.BaseModel, extra="allow"):
    """A JSON object that is written back as it was read: unknown keys are kept, and no default is added."""

    @classmethod
    def parse(cls, stored: Mapping[str, Any], path: StoragePath) -> Self:
        try:
            return cls.model_validate(stored)
        except pydantic.ValidationError:
            raise integrity.wrong_shape(path) from None

    @classmethod
    def read(cls, path: StoragePath) -> Self:
        return cls.parse(integrity.read_json(path), path)

    @classmethod
    def read_or_none(cls, path: StoragePath) -> Self | None:
        with contextlib.suppress(integrity.DamagedFile):
            return cls.read(path)
        return None

    def to_json(self, *excluded: str) -> dict[str, Any]:
        return self.model_dump(exclude_unset=True, exclude=set(excluded))
