"""Pickled messages, and file descriptors, over a Unix socket.

Each frame is a length and a pickled list of messages. Any thread may send, and frames never mix.
Only one thread may read. `post` never waits, so two peers that both have much to say cannot block
each other.
"""

import pickle
import select
import socket
import struct
import threading
from collections import deque
from typing import Any

from headrace.executors.packing.wire import from_wire, to_wire

_LENGTH = struct.Struct("<I")
_READ_BYTES = 1 << 16
_MOST_DESCRIPTORS = 16

# Without this, writing to a dead peer kills a trainer that has restored the default for SIGPIPE.
_QUIET = getattr(socket, "MSG_NOSIGNAL", 0)


class Channel:
    """Sending to a peer that has gone does nothing; its end shows when reading, as `EOFError`."""

    def __init__(self, connection: socket.socket) -> None:
        connection.setblocking(True)  # whatever `socket.setdefaulttimeout` says
        self.socket = connection
        self.descriptors: deque[int] = deque()
        """Those received, in order. Each is here by the time that its message is."""

        self._unread = bytearray()
        self._messages: deque[Any] = deque()
        self._backlog: deque[tuple[bytes, Any]] = deque()
        self._send_lock = threading.Lock()

    def send(self, *messages: Any, attach: Any = None) -> None:
        """Waits until all is sent. `attach` has a `fileno()`, which goes along."""
        with self._send_lock:
            self._backlog.append((_framed(messages), attach))
            self._write(0)

    def post(self, *messages: Any, attach: Any = None) -> bool:
        """Never waits. True if this has started a backlog, for `flush` to send when it can."""
        with self._send_lock:
            self._backlog.append((_framed(messages), attach))
            return len(self._backlog) == 1 and not self._write(socket.MSG_DONTWAIT)

    def is_free(self, seconds: float) -> bool:
        """Whether a send that is under way ends within `seconds`."""
        free = self._send_lock.acquire(timeout=seconds)
        if free:
            self._send_lock.release()
        return free

    def flush(self) -> bool:
        """Whether the backlog is now gone."""
        with self._send_lock:
            return self._write(socket.MSG_DONTWAIT)

    def _write(self, flags: int) -> bool:
        while self._backlog:
            data, attach = self._backlog[0]
            try:
                if attach is None:
                    sent = self.socket.send(data, flags | _QUIET)
                else:
                    rights = socket.SOL_SOCKET, socket.SCM_RIGHTS, struct.pack("i", attach.fileno())
                    sent = self.socket.sendmsg([data], [rights], flags | _QUIET)
            except BlockingIOError:
                return False
            except OSError:
                self._backlog.clear()
                break
            if sent == len(data):
                self._backlog.popleft()
            else:
                self._backlog[0] = data[sent:], None
        return True

    def poll(self) -> Any:
        """The next message, or None if there is none yet."""
        try:
            while not self._messages:
                self._read(socket.MSG_DONTWAIT)
        except BlockingIOError:
            return None
        return self._messages.popleft()

    def receive(self) -> Any:
        while not self._messages:
            self._read(0)
        return self._messages.popleft()

    def arrived(self) -> list[Any]:
        """The messages that one read of a readable socket completes."""
        self._read(0)
        messages = list(self._messages)
        self._messages.clear()
        return messages

    def wait(self, seconds: float | None = None) -> bool:
        """Whether there is something to read. This takes nothing, so interrupting it is safe."""
        if self.socket.fileno() < 0:
            return True  # reading then tells of the end
        poller = select.poll()
        poller.register(self.socket, select.POLLIN)
        return bool(self._messages or poller.poll(None if seconds is None else seconds * 1000))

    def _read(self, flags: int) -> None:
        try:
            space = socket.CMSG_SPACE(4 * _MOST_DESCRIPTORS)
            data, extras, status, _ = self.socket.recvmsg(_READ_BYTES, space, flags)
        except OSError as error:
            if isinstance(error, ConnectionError) or self.socket.fileno() < 0:
                raise EOFError from None
            raise
        if not data:
            raise EOFError
        if status & socket.MSG_CTRUNC:
            raise OSError("A descriptor was lost on its way. Raise the limit with ulimit -n.")
        for _, _, numbers in extras:
            self.descriptors.extend(memoryview(numbers).cast("i"))
        unread, start = self._unread, 0
        unread += data
        while len(unread) - start >= _LENGTH.size:
            stop = start + _LENGTH.size + _LENGTH.unpack_from(unread, start)[0]
            if stop > len(unread):
                break
            self._messages.extend(map(from_wire, pickle.loads(unread[start + _LENGTH.size : stop])))
            start = stop
        del unread[:start]

    def hang_up(self) -> None:
        """Ends the connection, even if a forked process holds a copy of it."""
        try:
            self.socket.shutdown(socket.SHUT_RDWR)
        except OSError:
            return


def _framed(messages: tuple[Any, ...]) -> bytes:
    data = pickle.dumps(list(map(to_wire, messages)), 5)
    return _LENGTH.pack(len(data)) + data
