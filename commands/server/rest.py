"""The JSON of TF Serving's REST API: predict requests and responses, a model's status, and errors."""

import base64
from collections.abc import Mapping, Sequence
from http import HTTPStatus
from typing import Any

import numpy as np
import orjson

from models.inference.decoders import Predictions
from models.inference.model import DEFAULT_SIGNATURE

type Columns = dict[str, list[Any]]


class Refusal(Exception):
    """Ends a request with this status. The message goes to the client."""

    def __init__(self, message: str, status: HTTPStatus = HTTPStatus.BAD_REQUEST) -> None:
        super().__init__(message)
        self.status = status


class PredictRequest:
    """A request in row format, which has `instances`, or in column format, which has `inputs`."""

    def __init__(self, body: bytes) -> None:
        try:
            document = orjson.loads(body)
        except orjson.JSONDecodeError as error:
            raise Refusal(f"JSON Parse error: {error}") from None
        if not isinstance(document, dict) or not document.keys() & {"instances", "inputs"}:
            raise Refusal("Missing 'inputs' or 'instances' key")
        if document.keys() >= {"instances", "inputs"}:
            raise Refusal("Give only one of 'inputs' and 'instances'.")
        if not isinstance(signature := document.get("signature_name", ""), str):
            raise Refusal("'signature_name' must be a string.")
        self.signature, self._is_row_format = signature or DEFAULT_SIGNATURE, "instances" in document
        self._values = document["instances" if self._is_row_format else "inputs"]

    def columns(self, names: Sequence[str]) -> Columns:
        """Returns the strings for each of the signature's inputs. Only serialized examples stay bytes."""
        columns = (_from_instances if self._is_row_format else _from_inputs)(self._values, names)
        if not all(isinstance(column, list) and column for column in columns.values()):
            raise Refusal("Each input must be a list of at least one string.")
        if len(set(map(len, columns.values()))) > 1:
            raise Refusal(f"{' and '.join(names)} must have the same size")
        return {
            name: [value if isinstance(value, str) else _decode(name, value) for value in column]
            for name, column in columns.items()
        }

    def response(self, predictions: Predictions) -> bytes:
        """Returns the outputs in the request's format. A single output is not named."""
        outputs = {name: _serializable(values) for name, values in predictions.items()}
        content: Any = outputs
        if len(outputs) == 1:
            [content] = outputs.values()
        elif self._is_row_format:
            content = [dict(zip(outputs, row, strict=True)) for row in zip(*outputs.values(), strict=True)]
        key = "predictions" if self._is_row_format else "outputs"
        return orjson.dumps({key: content}, option=orjson.OPT_SERIALIZE_NUMPY)


def _from_instances(instances: Any, names: Sequence[str]) -> Mapping[str, Any]:
    if not isinstance(instances, list) or not instances:
        raise Refusal("'instances' must be a list of at least one value.")
    if len(names) == 1 and not _is_named(instances[0]):
        return {names[0]: instances}
    for number, instance in enumerate(instances):
        if not _is_named(instance) or instance.keys() != set(names):
            raise Refusal(f"Element {number} of 'instances' must be an object with the keys {_list(names)}.")
    return {name: [instance[name] for instance in instances] for name in names}


def _from_inputs(inputs: Any, names: Sequence[str]) -> Mapping[str, Any]:
    if len(names) == 1 and not _is_named(inputs):
        return {names[0]: inputs}
    if not _is_named(inputs) or not inputs.keys() >= set(names):
        raise Refusal(f"'inputs' must be an object with the keys {_list(names)}.")
    return {name: inputs[name] for name in names}


def _is_named(value: Any) -> bool:
    return isinstance(value, dict) and value.keys() != {"b64"}


def _list(names: Sequence[str]) -> str:
    return ", ".join(map(repr, names))


def _decode(name: str, value: Any) -> str | bytes:
    try:
        content = base64.b64decode(value["b64"], validate=True)
    except (TypeError, KeyError, ValueError):
        raise Refusal(f'Each value of {name!r} must be a string, or {{"b64": "..."}}.') from None
    return content if name == "examples" else content.decode(errors="replace")


def _serializable(values: np.ndarray) -> Any:
    """Numbers stay in arrays, which orjson writes quickly and with the shortest digits for float32."""
    return values.tolist() if values.dtype == object else np.ascontiguousarray(values)


def version_status(number: int, state: str, error: str = "") -> dict[str, Any]:
    status = {"error_code": "UNKNOWN" if error else "OK", "error_message": error}
    return {"version": str(number), "state": state, "status": status}


def metadata(name: str, number: int, signatures: Mapping[str, Any]) -> dict[str, Any]:
    return {
        "model_spec": {"name": name, "signature_name": "", "version": str(number)},
        "metadata": {"signature_def": {"signature_def": signatures}},
    }
