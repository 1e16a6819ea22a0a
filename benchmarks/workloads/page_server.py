"""A loopback server of numbered pages that answers late and costs next to no CPU time."""

import asyncio
import multiprocessing
import selectors
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from typing import cast

HOST = "127.0.0.1"
PAGE_BYTES = 16_384
DELAY_SECONDS = 0.05


def page(number: int) -> bytes:
    return b"%015d\n" % number * (PAGE_BYTES // 16)


@contextmanager
def serve_pages() -> Iterator[int]:
    """Serves `GET /NUMBER` from a process of its own, and gives the port."""
    with socket.create_server((HOST, 0)) as listener:
        server = multiprocessing.Process(target=_serve, args=(listener,), daemon=True)
        server.start()
        try:
            yield listener.getsockname()[1]
        finally:
            server.kill()
            server.join()


def _serve(listener: socket.socket) -> None:
    # epoll would round each wait up to a whole millisecond.
    loop = asyncio.SelectorEventLoop(selectors.SelectSelector())
    loop.run_until_complete(loop.create_server(_Connection, sock=listener, backlog=1024))
    loop.run_forever()


class _Connection(asyncio.Protocol):
    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._unread = b""

    def data_received(self, data: bytes) -> None:
        *requests, self._unread = (self._unread + data).split(b"\r\n\r\n")
        for request in requests:
            number = int(request.split()[1].lstrip(b"/"))
            asyncio.get_running_loop().call_later(DELAY_SECONDS, self._answer, number)

    def _answer(self, number: int) -> None:
        if not self._transport.is_closing():
            head = b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n" % PAGE_BYTES
            self._transport.write(head + page(number))
