"""The server's routes."""

import asyncio
import contextlib
import functools
import re
import time
import traceback
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass
from http import HTTPStatus
from typing import Any

import orjson
from starlette.applications import Starlette
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route

from commands.server import metrics, rest
from commands.server.access import require_access
from commands.server.batching import Batcher
from commands.server.live_version import LiveVersion, Served
from commands.server.request_log import RequestLog
from commands.server.rest import Columns, Refusal
from common.errors import InputError
from common.integrity import DamagedFile
from common.progress import log
from models.inference.model import DEFAULT_SIGNATURE

_MODEL_PATH = re.compile(
    r"/v1/models/(?P<name>[^/:]+)(?:/versions/(?P<version>\d{1,18}))?(?P<action>:predict|/metadata|)",
    re.IGNORECASE | re.ASCII,
)
_METRICS_PATHS = ("/metrics", "/monitoring/prometheus/metrics")
_MAX_ROWS = 2048
# Outputs such as entities are padded to the longest row, so a response grows with this product.
_MAX_ROWS_TIMES_LENGTH = 2**22
_BODY_SECONDS = 30
_REFUSAL_HEADERS = {
    HTTPStatus.UNAUTHORIZED: {"WWW-Authenticate": "Bearer"},
    HTTPStatus.SERVICE_UNAVAILABLE: {"Retry-After": "1"},
}


@dataclass(frozen=True)
class ServerSettings:
    name: str
    token: str | None
    is_local: bool  # whether it listens on loopback only
    max_bytes: int
    max_queue: int


class Server:
    def __init__(self, live: LiveVersion, settings: ServerSettings, request_log: RequestLog | None) -> None:
        self._live, self._settings, self._request_log = live, settings, request_log
        self._metrics, self._loading = metrics.Metrics(), asyncio.Lock()
        self._batcher = Batcher(settings.max_queue, self._metrics.batch_rows.observe)
        self._metrics.waiting.set_function(lambda: self._batcher.waiting)
        self._metrics.version.set_function(lambda: live.current.number)
        self._metrics.load_failures.set_function(lambda: live.load_failures)
        methods = ["GET", "POST", "PUT", "PATCH", "DELETE", "OPTIONS"]
        routes = [Route("/health", self._health), Route("/{path:path}", self._respond, methods=methods)]
        self.app = Starlette(routes=routes, lifespan=self._following_pushes)

    @contextlib.asynccontextmanager
    async def _following_pushes(self, _: Starlette) -> AsyncIterator[None]:
        task = asyncio.create_task(self._live.follow())
        yield
        task.cancel()

    async def _health(self, _: Request) -> Response:
        return _json({"status": "ok"})

    async def _respond(self, request: Request) -> Response:
        started = time.perf_counter()
        try:
            response = await self._route(request)
        except Refusal as refusal:
            response = _json({"error": str(refusal)}, refusal.status, _REFUSAL_HEADERS.get(refusal.status))
        except DamagedFile as error:
            log.error("%s", error)
            response = _json({"error": "The model's files are damaged."}, HTTPStatus.INTERNAL_SERVER_ERROR)
        except InputError as error:
            response = _json({"error": str(error)}, HTTPStatus.BAD_REQUEST)
        except Exception as error:
            # The error's message is left out, since it may quote the request.
            frames = "".join(traceback.format_tb(error.__traceback__))
            log.error("A request failed with %s:\n%s", type(error).__name__, frames)
            response = _json({"error": "The model failed."}, HTTPStatus.INTERNAL_SERVER_ERROR)
        if request.method == "POST":
            self._metrics.requests.labels(int(response.status_code)).inc()
            if response.status_code == HTTPStatus.OK:
                self._metrics.seconds.observe(time.perf_counter() - started)
        return response

    async def _route(self, request: Request) -> Response:
        require_access(request, self._settings.token, self._settings.is_local)
        path, method = request.scope["path"], request.method
        if path in _METRICS_PATHS and method == "GET":
            return Response(self._metrics.page(), media_type=metrics.CONTENT_TYPE)
        match = _MODEL_PATH.fullmatch(path)
        action = match["action"].lower() if match else ""
        if not match or method != ("POST" if action == ":predict" else "GET"):
            status = HTTPStatus.BAD_REQUEST if path.startswith("/v1/") else HTTPStatus.NOT_FOUND
            raise Refusal(f"Malformed request: {method} {path}", status)
        name, version = match["name"], int(match["version"]) if match["version"] else None
        if not action:
            return self._status(name, version)
        served = self._live.current
        if name != self._settings.name or version not in (None, served.number):
            wanted = f"Latest({name})" if version is None else f"Specific({name}, {version})"
            raise Refusal(f"Servable not found for request: {wanted}", HTTPStatus.NOT_FOUND)
        if action == ":predict":
            return await self._predict(request, served)
        signatures = await self._with_tensorflow(lambda: served.model.signature_definitions)
        return _json(rest.metadata(name, served.number, signatures))

    def _status(self, name: str, version: int | None) -> Response:
        if name != self._settings.name:
            raise Refusal(f"Could not find any versions of model {name}", HTTPStatus.NOT_FOUND)
        statuses = [item for item in self._live.statuses() if version in (None, int(item["version"]))]
        if not statuses:
            raise Refusal(f"Could not find version {version} of model {name}", HTTPStatus.NOT_FOUND)
        return _json({"model_version_status": statuses})

    async def _predict(self, request: Request, served: Served) -> Response:
        self._batcher.require_room()
        model, parsed = served.model, rest.PredictRequest(await self._body(request))
        signature = parsed.signature
        is_default = signature == DEFAULT_SIGNATURE
        find_inputs = functools.partial(model.inputs, signature)
        names = find_inputs() if is_default else await self._with_tensorflow(find_inputs)
        if not names:
            raise Refusal(f'Serving signature name: "{signature}" not found in signature def')
        texts = parsed.columns(names)
        rows = _require_size(texts)
        predictions = await self._batcher.predict(model, signature, texts)
        self._metrics.texts.inc(rows)
        if self._request_log and is_default:
            is_logged = await asyncio.to_thread(self._request_log.write, served, texts, predictions)
            self._metrics.log_failures.inc(not is_logged)
        headers = {"Bertline-Version": str(served.number)}
        return Response(parsed.response(predictions), headers=headers, media_type="application/json")

    async def _with_tensorflow[Result](self, function: Callable[[], Result]) -> Result:
        """Runs a function that may load the SavedModel. Calls take turns, so that it is loaded only once."""
        async with self._loading:
            return await asyncio.to_thread(function)

    async def _body(self, request: Request) -> bytes:
        limit, body = self._settings.max_bytes, bytearray()
        too_large = f"The request has more than {limit:,} bytes, which is the server's --max-bytes."
        if int(request.headers.get("content-length", 0)) > limit:
            raise Refusal(too_large, HTTPStatus.CONTENT_TOO_LARGE)
        try:
            async with asyncio.timeout(_BODY_SECONDS):
                async for part in request.stream():
                    body += part
                    if len(body) > limit:
                        raise Refusal(too_large, HTTPStatus.CONTENT_TOO_LARGE)
        except (TimeoutError, ClientDisconnect):
            raise Refusal("The request's body did not arrive.", HTTPStatus.REQUEST_TIMEOUT) from None
        return bytes(body)


def _require_size(texts: Columns) -> int:
    """Returns the number of rows, unless the request is too large."""
    columns = list(texts.values())
    rows, longest = len(columns[0]), max(len(text) for column in columns for text in column)
    if rows > (limit := min(_MAX_ROWS, max(_MAX_ROWS_TIMES_LENGTH // max(longest, 1), 1))):
        message = f"The request has {rows:,} texts. At the length of its longest, the limit is {limit:,}."
        raise Refusal(message, HTTPStatus.CONTENT_TOO_LARGE)
    return rows


def _json(content: Any, status: int = HTTPStatus.OK, headers: dict[str, str] | None = None) -> Response:
    return Response(orjson.dumps(content), status, headers, "application/json")
