"""Uvicorn's server, accepting many connections per event loop iteration.

The event loop accepts one connection per iteration. Under load the others would wait in the
kernel's backlog, where they can be neither batched nor rejected, and would delay health checks.
For clients that open a connection per request, stock uvicorn uses 25% more CPU time per list.
"""

import asyncio
import logging
import socket
import time

import uvicorn
from starlette.types import ASGIApp

from nextitem.service.server.peers import PeerFilter
from nextitem.service.server.protocol import HttpProtocol

logger = logging.getLogger(__name__)

_MAX_ACCEPTS_PER_ITERATION = 512
_KEEP_ALIVE_GRACE_SECONDS = 0.5
_DRAIN_TIMEOUT_SECONDS = 8  # with the grace period, under Docker's stop timeout of 10 s
_TICKS_PER_TIMEOUT_CHECK = 10  # uvicorn ticks ten times a second


class HttpServer(uvicorn.Server):
    def __init__(
        self, app: ASGIApp, listener: socket.socket, peer_filter: PeerFilter | None = None
    ) -> None:
        config = uvicorn.Config(
            app,
            interface="asgi3",
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            server_header=False,
            timeout_graceful_shutdown=_DRAIN_TIMEOUT_SECONDS,
        )
        super().__init__(config)
        self._loop = asyncio.get_running_loop()
        self._listener = listener
        self._peer_filter = peer_filter
        self._has_rejected_peer = False
        self._accept_limit = 1
        self._connect_tasks: set[asyncio.Task[object]] = set()

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets=[])
        self._listener.setblocking(False)
        self._start_accepting()

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._loop.remove_reader(self._listener)
        self._listener.close()
        await asyncio.gather(*self._connect_tasks, return_exceptions=True)
        # Closing now would race an active client's next request. Its response closes instead.
        for connection in self.server_state.connections:
            connection.retire(within=0)
        deadline = self._loop.time() + _KEEP_ALIVE_GRACE_SECONDS
        while self.server_state.connections and self._loop.time() < deadline:
            await asyncio.sleep(0.02)
        await super().shutdown()

    async def on_tick(self, counter: int) -> bool:
        if counter % _TICKS_PER_TIMEOUT_CHECK == 0:
            now = time.monotonic()
            for connection in list(self.server_state.connections):
                if isinstance(connection, HttpProtocol):
                    connection.enforce_timeouts(now)
        return await super().on_tick(counter)

    def _start_accepting(self) -> None:
        if not self.should_exit:
            self._loop.add_reader(self._listener, self._accept_connections)

    def _accept_connections(self) -> None:
        for _ in range(self._accept_limit):
            try:
                client_socket, address = self._listener.accept()
            except BlockingIOError, ConnectionError:
                self._accept_limit = 1
                return
            except OSError:  # no free file descriptor until a connection closes
                self._loop.remove_reader(self._listener)
                self._loop.call_later(0.1, self._start_accepting)
                return
            if self._peer_filter and not self._peer_filter(address[0]):
                client_socket.close()
                self._log_rejected_peer(address[0])
                continue
            task = self._loop.create_task(
                self._loop.connect_accepted_socket(self._create_protocol, client_socket)
            )
            self._connect_tasks.add(task)
            task.add_done_callback(self._connect_tasks.discard)
        # A slow start lets the other workers accept part of a small burst.
        self._accept_limit = min(2 * self._accept_limit, _MAX_ACCEPTS_PER_ITERATION)

    def _log_rejected_peer(self, host: str) -> None:
        if not self._has_rejected_peer:
            self._has_rejected_peer = True
            logger.warning(
                "Closed a connection from %s, which is outside the attached subnets. To accept "
                "such clients, set NEXTITEM_API_KEY and NEXTITEM_ADMIN_KEY.",
                host,
            )

    def _create_protocol(self) -> HttpProtocol:
        return HttpProtocol(self.config, self.server_state)
