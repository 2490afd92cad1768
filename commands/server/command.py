"""`bertline serve`: answers TF Serving's REST requests with the live version, until it is stopped."""

import argparse
import contextlib
import socket
from pathlib import Path
from urllib.parse import quote

import uvicorn

from commands.server.access import TOKEN_VARIABLE, is_loopback, read_token
from commands.server.app import Server, ServerSettings
from commands.server.live_version import LiveVersion
from commands.server.request_log import RequestLog
from common.console import Console
from common.errors import InputError
from registry.versions import find_version

# Kubernetes waits 30 seconds before it kills a container.
_DRAIN_SECONDS = 25
# This is longer than load balancers keep an idle connection, so they never reuse one that is being closed.
_KEEP_ALIVE_SECONDS = 620


def main(arguments: argparse.Namespace, console: Console) -> int:
    name, token = arguments.name or _default_name(arguments.model), read_token(arguments.token_file)
    if {"/", ":"} & set(name):
        raise InputError(f"A model's name cannot have / or : in it, so give a --name other than {name!r}.")
    if min(arguments.max_bytes, arguments.max_queue) < 1:
        raise InputError("--max-bytes and --max-queue must be at least 1.")
    with _listen(arguments.host, arguments.port) as listener, console.temporary_log():
        host, port = listener.getsockname()[:2]
        settings = ServerSettings(name, token, is_loopback(host), arguments.max_bytes, arguments.max_queue)
        live = LiveVersion(arguments.model, arguments.runtime)
        server = Server(live, settings, RequestLog(Path(arguments.log)) if arguments.log else None)
        config = uvicorn.Config(
            server.app,
            log_config=None,
            log_level="error",
            access_log=False,
            server_header=False,
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=_DRAIN_SECONDS,
        )
        if not settings.is_local and not token:
            console.say(f"Anyone who can reach this port can use the model. {TOKEN_VARIABLE} sets a token.")
        address = f"http://{f'[{host}]' if ':' in host else host}:{port}/v1/models/{quote(name)}"
        # After it has drained, uvicorn raises the signal again.
        with contextlib.suppress(KeyboardInterrupt):
            console.say(f"Serving version {live.current.number} ({live.current.model.runtime}) at {address}")
            uvicorn.Server(config).run([listener])
    return 0


def _default_name(model: str) -> str:
    """Returns the name of the output folder, which is "tickets" for out/tickets/serving/3."""
    version = find_version(model)
    folder = version.parent if version.name.isdecimal() else version
    return (folder.parent if folder.name == "serving" else folder).name or "model"


def _listen(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host, port), family=family, backlog=2048)
    except (OSError, OverflowError) as error:
        raise InputError(f"The server cannot listen on port {port} of {host}: {error}") from error
