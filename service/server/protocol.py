"""Uvicorn's HTTP/1.1 protocol, extended with behaviour that it has no option for.

It adds a header size limit, read and write timeouts, requests that offer an HTTP/2 upgrade, and a
single-write response for fast routes. It overrides uvicorn's internals, which is why
pyproject.toml caps uvicorn's version.
"""

import math
import time
import weakref

from httptools import HttpParserError, HttpParserUpgrade, HttpRequestParser
from starlette.types import Scope
from uvicorn import Config
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol
from uvicorn.server import ServerState

from nextitem.service.problems import MEDIA_TYPE, ProblemError

MAX_HEADER_BYTES = 65_535  # including the URL; httptools rejects a longer URL
READ_TIMEOUT_SECONDS = 30  # between two reads of one request
REQUEST_TIMEOUT_SECONDS = 60  # from a request's first byte to its last
WRITE_TIMEOUT_SECONDS = 30  # during which the client reads none of a buffered response
IDLE_TIMEOUT_SECONDS = 75  # longer than the 60 s for which load balancers reuse a connection

_JSON_RESPONSE_TEMPLATE = (
    b"HTTP/1.1 200 OK\r\n%bcontent-type: application/json\r\ncache-control: no-store\r\n"
    b"content-length: %d\r\n\r\n%b"
)


class HttpProtocol(HttpToolsProtocol):
    def __init__(self, config: Config, server_state: ServerState) -> None:
        super().__init__(config, server_state, {"connection": weakref.proxy(self)})
        self._header_bytes = 0
        self._read_deadline = time.monotonic() + IDLE_TIMEOUT_SECONDS
        self._request_deadline: float | None = None  # set while a request is partly received
        self._received_scope: object = self.scope  # of the last request that was fully received
        self._write_deadline = math.inf
        self._unsent_bytes = 0

    def data_received(self, data: bytes | memoryview) -> None:
        self._parse_requests(data)
        is_responding = self.cycle is not None and not self.cycle.response_complete
        if self.scope is self._received_scope:
            self._header_bytes = 0
            self._read_deadline = (
                math.inf if is_responding else time.monotonic() + IDLE_TIMEOUT_SECONDS
            )
            return
        # During a response, `data` may consist mostly of earlier, pipelined requests.
        is_in_header = "method" not in self.scope and not is_responding
        self._header_bytes = self._header_bytes + len(data) if is_in_header else 0
        if self._header_bytes > MAX_HEADER_BYTES and not self.transport.is_closing():
            self._reject_request()
        now = time.monotonic()
        self._request_deadline = self._request_deadline or now + REQUEST_TIMEOUT_SECONDS
        self._read_deadline = min(now + READ_TIMEOUT_SECONDS, self._request_deadline)

    def on_message_complete(self) -> None:
        self._received_scope, self._request_deadline = self.scope, None
        super().on_message_complete()

    def on_response_complete(self) -> None:
        if self.pipeline:
            super().on_response_complete()
        elif not self.transport.is_closing():
            self.flow.resume_reading()
            self._read_deadline = self._request_deadline or time.monotonic() + IDLE_TIMEOUT_SECONDS

    def enforce_timeouts(self, now: float) -> None:
        """Close the connection if a deadline has passed. A periodic call costs less than timers."""
        unsent_bytes = self.transport.get_write_buffer_size()
        if unsent_bytes != self._unsent_bytes:
            self._unsent_bytes = unsent_bytes
            self._write_deadline = now + WRITE_TIMEOUT_SECONDS if unsent_bytes else math.inf
        if self._write_deadline < now:
            self.transport.abort()  # close() would wait for the buffer to drain
        elif self._read_deadline < now:
            self.transport.close()

    def write_json(self, scope: Scope, body: bytes) -> bool:
        """Send a 200 response in one write instead of ASGI's two.

        Returns False, and writes nothing, if the caller must use ASGI's `send`.
        """
        cycle = self.cycle
        is_pipelined = scope is not cycle.scope
        if is_pipelined or self.flow.write_paused or cycle.disconnected or not cycle.keep_alive:
            return False
        default_headers = b"".join([b"%b: %b\r\n" % header for header in cycle.default_headers])
        self.transport.write(_JSON_RESPONSE_TEMPLATE % (default_headers, len(body), body))
        cycle.response_started = cycle.response_complete = True
        self.on_response_complete()
        return True

    def _parse_requests(self, data: bytes | memoryview) -> None:
        while data:
            try:
                return self.parser.feed_data(data)
            except HttpParserError:
                return self._reject_request()
            except HttpParserUpgrade as upgrade:
                # Java's client sends `Upgrade: h2c` by default, and httptools then stops before
                # the body. Decline the upgrade by parsing the request again without that header.
                lines = [b"%b: %b" % header for header in self.headers if header[0] != b"upgrade"]
                if len(lines) == len(self.headers):  # CONNECT
                    return self._reject_request()
                request_line = b"%b %b HTTP/1.1" % (self.parser.get_method(), self.url)
                data = b"\r\n".join([request_line, *lines, b"", data[upgrade.args[0] :]])
                self.parser = HttpRequestParser(self)

    def _should_upgrade(self) -> bool:
        """True makes uvicorn skip a request that has `Upgrade`, for `_parse_requests` to handle."""
        return True

    def _reject_request(self) -> None:
        if max(self._header_bytes, len(getattr(self, "url", b""))) > MAX_HEADER_BYTES:
            problem = ProblemError(
                413,
                f"URL: The URL and headers exceed {MAX_HEADER_BYTES} bytes. Use POST /recommend.",
            )
        else:
            problem = ProblemError(
                400,
                "This is not valid HTTP. Percent-encode ids in the URL, and send one Host header.",
            )
        header = (
            f"HTTP/1.1 {problem.status} \r\ncontent-type: {MEDIA_TYPE}\r\n"
            f"content-length: {len(problem.body)}\r\nconnection: close\r\n\r\n"
        )
        self.transport.write(header.encode() + problem.body)
        self.transport.close()
