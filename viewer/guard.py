"""What every request passes first: the Host header and the token. It also sets every answer's headers."""

import re
from hmac import compare_digest

from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

LOOPBACK = re.compile(rb"(127\.0\.0\.1|localhost|\[::1\])(:\d{1,5})?", re.IGNORECASE)  # any port, for SSH tunnels
POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
)
HEADERS = {
    "cache-control": "no-store",
    "content-security-policy": POLICY,
    "cross-origin-opener-policy": "same-origin",
    "cross-origin-resource-policy": "same-origin",
    "referrer-policy": "no-referrer",
    "x-content-type-options": "nosniff",
}
WRONG_HOST = "Refused: Slidewise answers only at 127.0.0.1 and localhost."
WRONG_TOKEN = "Refused: open the whole address that `slidewise view` printed. It changes at every start."


class Guard:
    """The token is the first part of every path, and is taken off here, so the application never sees it.

    A cookie would not do: browsers send it to every other port of the same host.
    """

    def __init__(self, app: ASGIApp, token: str) -> None:
        self._app = app
        self._token = token.encode()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                added = [(name.encode(), value.encode()) for name, value in HEADERS.items()]
                message = {**message, "headers": [*message.get("headers", ()), *added]}
            await send(message)

        hosts = [value for name, value in scope["headers"] if name == b"host"]
        given, slash, rest = scope["path"].removeprefix("/").partition("/")
        app: ASGIApp = self._app
        if len(hosts) != 1 or not LOOPBACK.fullmatch(hosts[0]):
            app = PlainTextResponse(WRONG_HOST, 403)
        elif not compare_digest(given.encode(errors="replace"), self._token):
            app = PlainTextResponse(WRONG_TOKEN, 403)
        elif not slash:  # the page's addresses are relative to a folder
            app = PlainTextResponse("", 307, {"location": f"/{given}/"})
        await app({**scope, "path": f"/{rest}", "raw_path": None}, receive, send_with_headers)
