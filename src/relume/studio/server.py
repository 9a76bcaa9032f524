"""Serving the page and its requests until the user stops it."""

import contextlib
import errno
import ipaddress
import json
import logging
import mimetypes
import signal
import socket
from collections.abc import Callable
from pathlib import Path

import uvicorn
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Mount
from starlette.staticfiles import StaticFiles

from relume.errors import RelumeError
from relume.studio.api import Api
from relume.studio.folder import working_folder
from relume.studio.guard import Guard
from relume.studio.models import Models
from relume.studio.notes import Notes

USUAL_PORT = 7355
_log = logging.getLogger("relume")


def _in_plain_words(_: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        status, message = error.status_code, error.detail
    elif isinstance(error, RelumeError | ClientDisconnect):
        status, message = 400, str(error)
    elif isinstance(error, MemoryError):
        status, message = 507, "There is not enough memory for that. Close other programs."
    elif isinstance(error, OSError):
        status = 507
        message = (
            f"The studio cannot use its temporary folder: {error.strerror}. "
            "Free some space, or restart it with TMPDIR set to another."
        )
    else:
        status, message = 500, f"Relume met a fault of its own: {error!r:.300}"
    return Response(json.dumps({"error": message}), status, media_type="application/json")


def _application(api: Api) -> Starlette:
    # Windows takes these from its registry, where they are often wrong.
    mimetypes.add_type("text/javascript", ".js")
    mimetypes.add_type("text/css", ".css")
    page = StaticFiles(directory=Path(__file__).with_name("page"), html=True)
    errors = HTTPException, RelumeError, ClientDisconnect, MemoryError, OSError, Exception
    return Starlette(
        routes=[*api.routes(), Mount("/", page)],
        exception_handlers=dict.fromkeys(errors, _in_plain_words),
    )


def _listen(host: str, port: int | None) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, USUAL_PORT if port is None else port), family=family)
    except (OSError, TypeError) as error:  # the second for a name that cannot be encoded
        if port is None and getattr(error, "errno", None) == errno.EADDRINUSE:
            return _listen(host, 0)
        raise RelumeError(
            f"Cannot listen on {host}, port {port or USUAL_PORT}: "
            f"{getattr(error, 'strerror', error)}. Choose another --port or --host."
        ) from error


def serve(
    models: Models,
    *,
    host: str,
    port: int | None,
    upload_megabytes: int,
    ready: Callable[[str], None],
) -> None:
    """`ready` is given the page's address. Returns at Ctrl+C, with nothing left on the disk."""
    notes = Notes()
    with (
        contextlib.suppress(KeyboardInterrupt),
        _listen(host, port) as listener,
        working_folder() as folder,
        notes.listening(),
    ):
        address, port = listener.getsockname()[:2]
        names, bound = [host], ipaddress.ip_address(address)
        if not bound.is_loopback:
            names += [socket.gethostname(), f"{socket.gethostname()}.local"]
            _log.warning("The studio has no login: whoever reaches %s can use it.", host)
        if bound.is_unspecified:
            address = "::1" if bound.version == 6 else "127.0.0.1"
        api = Api(folder, models, notes, upload_megabytes)
        config = uvicorn.Config(
            Guard(_application(api), names),
            lifespan="off",
            ws="none",
            proxy_headers=False,
            log_level="warning",
            timeout_graceful_shutdown=1,
        )
        server = uvicorn.Server(config)
        # Requests that are cut off by the user's Ctrl+C are no errors.
        logging.getLogger("uvicorn.error").addFilter(lambda _: not server.should_exit)
        if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) is not signal.SIG_IGN:
            signal.signal(signal.SIGHUP, lambda *_: signal.raise_signal(signal.SIGTERM))
        with contextlib.closing(api.exports):
            ready(f"http://{f'[{address}]' if bound.version == 6 else address}:{port}/")
            server.run([listener])
