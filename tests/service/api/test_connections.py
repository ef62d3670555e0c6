"""Connection timeouts, with the limits shortened."""

import asyncio
import socket
from contextlib import asynccontextmanager, suppress

from nextitem.service.server import protocol
from nextitem.service.server.acceptor import HttpServer

GET_REQUEST = b"GET / HTTP/1.1\r\nhost: localhost\r\n\r\n"
POST_HEADER = b"POST / HTTP/1.1\r\nhost: localhost\r\ncontent-length: 9999\r\n\r\n"


def create_app(delay_seconds=0, body=b"{}"):
    async def respond(scope, receive, send):
        while (message := await receive()).get("more_body"):
            pass
        if message["type"] == "http.disconnect":
            return
        await asyncio.sleep(delay_seconds)
        if not scope["state"]["connection"].write_json(scope, body):
            headers = [(b"content-length", b"%d" % len(body))]
            await send({"type": "http.response.start", "status": 200, "headers": headers})
            await send({"type": "http.response.body", "body": body})

    return respond


@asynccontextmanager
async def run_server(app):
    listener = socket.create_server(("127.0.0.1", 0))
    server = HttpServer(app, listener)
    server_task = asyncio.create_task(server.serve())
    try:
        async with asyncio.timeout(30):
            yield server, listener.getsockname()
    finally:
        server.should_exit = True
        await server_task


async def wait_for_connection_count(server, expected_count):
    while len(server.server_state.connections) != expected_count:
        await asyncio.sleep(0.02)


def test_idle_and_stalled_connections_close_but_those_awaiting_a_response_do_not(monkeypatch):
    monkeypatch.setattr(protocol, "IDLE_TIMEOUT_SECONDS", 0.4)
    monkeypatch.setattr(protocol, "READ_TIMEOUT_SECONDS", 0.4)
    expected_counts = {
        b"": 0,
        GET_REQUEST[:8]: 0,
        POST_HEADER + b"{": 0,
        GET_REQUEST: 1,
        GET_REQUEST * 2: 2,
    }

    async def count_responses(address, request):
        client = socket.create_connection(address)
        client.sendall(request)
        reader, writer = await asyncio.open_connection(sock=client)
        received = await reader.read()
        writer.close()
        return received.count(b"HTTP/1.1 200")

    async def run_clients():
        # The delay exceeds both timeouts plus the interval at which they are checked.
        async with run_server(create_app(delay_seconds=1.5)) as (_, address):
            return await asyncio.gather(
                *(count_responses(address, request) for request in expected_counts)
            )

    assert asyncio.run(run_clients()) == list(expected_counts.values())


def test_a_request_that_never_pauses_is_closed_at_its_total_deadline(monkeypatch):
    monkeypatch.setattr(protocol, "REQUEST_TIMEOUT_SECONDS", 0.5)

    async def send_slowly(address, prefix):
        sent_count = 0
        with socket.create_connection(address) as client, suppress(ConnectionError):
            client.sendall(prefix)
            while sent_count < 200:
                await asyncio.sleep(0.05)
                sent_count += client.send(b"x")
        return sent_count

    async def run_clients():
        async with run_server(create_app()) as (_, address):
            return await asyncio.gather(
                send_slowly(address, POST_HEADER), send_slowly(address, b"GET /")
            )

    assert max(asyncio.run(run_clients())) < 200


def test_clients_that_never_read_are_disconnected_and_a_slow_reader_is_not(monkeypatch):
    monkeypatch.setattr(protocol, "WRITE_TIMEOUT_SECONDS", 0.5)
    body = b"x" * 2**24  # larger than the kernel's socket buffers

    async def run_clients():
        async with run_server(create_app(body=body)) as (server, address):
            clients = [socket.create_connection(address) for _ in range(3)]
            for request_count, client in enumerate(clients, 1):
                client.sendall(GET_REQUEST * request_count)
            await wait_for_connection_count(server, len(clients))
            reader, writer = await asyncio.open_connection(*address)
            writer.write(GET_REQUEST)
            await reader.readuntil(b"\r\n\r\n")
            for _ in range(16):
                await asyncio.sleep(0.2)
                await reader.readexactly(len(body) // 16)
            await wait_for_connection_count(server, 1)
            writer.write(GET_REQUEST)
            status_line = await reader.readline()
            for client in (writer, *clients):
                client.close()
            return status_line

    assert asyncio.run(run_clients()) == b"HTTP/1.1 200 OK\r\n"
