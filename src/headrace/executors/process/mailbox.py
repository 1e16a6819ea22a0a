"""A worker's messages, read so that they do not disturb user code.

The main thread collects them between its steps. A listening thread does so only while that one is
idle or late, because it would have to fight user code for the GIL.
"""

import threading
from collections.abc import Callable
from typing import Any

from headrace.executors.process.channel import Channel
from headrace.support import _native


class SocketMailbox:
    def __init__(
        self, channel: Channel, on_message: Callable[[Any], None], on_end: Callable[[], None]
    ) -> None:
        self._channel = channel
        self._on_message = on_message
        self._on_end = on_end
        self._ended = False
        self._reading = threading.Lock()
        self._held_until = _native.Alarm()
        self.hold(0)

    def hold(self, seconds: float) -> None:
        self._held_until.set(seconds)

    def collect(self) -> None:
        with self._reading:
            try:
                while (message := self._channel.poll()) is not None:
                    self._on_message(message)
            except EOFError:
                self._ended = True
                self._on_end()

    def listen(self) -> None:
        """Returns once the coordinator has hung up."""
        while not self._ended:
            self._held_until.wait_for_input(self._channel.socket.fileno())
            self.collect()
