"""Keeping other web sites out.

Any page in the user's browser can send requests to a local port. Its Origin gives it away, or, if
it has pointed a name of its own at this machine, its Host does.
"""

import re
from collections.abc import Iterable

from starlette.datastructures import Headers, MutableHeaders
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

_LOOPBACK = ("localhost", "127.0.0.1", "::1")
_HOST = re.compile(r"(?:\[(?P<six>[0-9a-f:.]+)\]|(?P<name>[^:\[\]]+))(?::\d{1,5})?")
_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'self'; base-uri 'none'; form-action 'self'; frame-ancestors 'none'"
    ),
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}


class Guard:
    """Answers to loopback's names, to `names`, and to the address that a request arrived at."""

    def __init__(self, app: ASGIApp, names: Iterable[str]) -> None:
        self._app = app
        self._names = {*_LOOPBACK, *(name.lower() for name in names)}

    def _objection(self, scope: Scope) -> str | None:
        headers = Headers(scope=scope)
        host = headers.get("host", "").lower()
        # The port is not compared, since a tunnel or a container may change it.
        parts = _HOST.fullmatch(host)
        if not parts or (parts["six"] or parts["name"]) not in {*self._names, scope["server"][0]}:
            return "The studio does not answer to this host name. Open the address that it printed."
        foreign = any(origin.lower() != f"http://{host}" for origin in headers.getlist("origin"))
        embedded = headers.get("sec-fetch-site", "none") not in ("none", "same-origin")
        if foreign or (embedded and scope["path"] != "/"):  # a link may lead to the page itself
            return "The studio takes requests only from its own page."
        return None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_guarded(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(_HEADERS)
            await send(message)

        objection = self._objection(scope)
        app = JSONResponse({"error": objection}, 403) if objection else self._app
        await app(scope, receive, send_guarded)
