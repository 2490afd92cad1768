"""Decides who may use the server."""

import hmac
import ipaddress
import os
import re
from http import HTTPStatus
from pathlib import Path

from starlette.requests import Request

from commands.server.rest import Refusal
from common.errors import InputError

TOKEN_VARIABLE = "BERTLINE_TOKEN"
_HOST_PORT = re.compile(r":\d+$")


def read_token(token_file: str | None) -> str | None:
    """Returns the bearer token, if there is one. It is never an argument, which other users could see."""
    try:
        token = Path(token_file).read_text() if token_file else os.environ.get(TOKEN_VARIABLE)
    except (OSError, ValueError) as error:
        raise InputError(f"--token-file {token_file} cannot be read: {error}") from error
    if token is not None and not token.strip():
        raise InputError(f"{token_file or TOKEN_VARIABLE} is empty, so it would protect nothing.")
    return token and token.strip()


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.rstrip(".").rpartition(".")[2] == "localhost"


def require_access(request: Request, token: str | None, is_local: bool) -> None:
    """`is_local` says that the server listens on loopback only."""
    if token:
        scheme, _, given = request.headers.get("authorization", "").partition(" ")
        if scheme.lower() != "bearer" or not hmac.compare_digest(given.encode("latin-1"), token.encode()):
            raise Refusal("Send the header 'Authorization: Bearer TOKEN'.", HTTPStatus.UNAUTHORIZED)
    elif is_local and not is_loopback(
        _HOST_PORT.sub("", request.headers.get("host", "")).strip("[]").lower()
    ):
        # Otherwise a web page could reach the server, by pointing its own domain at 127.0.0.1.
        message = "Without a token, this server answers only requests for localhost or a loopback address."
        raise Refusal(message, HTTPStatus.FORBIDDEN)
