"""Brings a `Shipment`'s memory files to another process, each once, and opens it there."""

import os
from collections.abc import Callable
from typing import NamedTuple

from headrace.executors.process.channel import Channel
from headrace.executors.program.manifest import Shipment
from headrace.support.system.memory_file import MemoryFile


class Attach(NamedTuple):
    """Comes with the descriptor of a memory file."""

    token: bytes


class Load(NamedTuple):
    shipment: Shipment
    is_new_plan: bool
    """If not, only what its stages hold has changed, and what was learnt of their speed stays."""


class Outgoing:
    """The files that the other end of one channel has."""

    def __init__(self, send: Callable[..., object]) -> None:
        self._send = send
        self._sent: list[bytes] = []

    def send(self, load: Load, files: dict[bytes, MemoryFile]) -> None:
        for token in load.shipment.files:
            if token not in self._sent:
                self._send(Attach(token), attach=files[token])
        self._sent = load.shipment.files
        self._send(load)


class Incoming:
    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._files: dict[bytes, MemoryFile] = {}

    def attach(self, message: Attach) -> None:
        descriptor = self._channel.descriptors.popleft()
        os.set_inheritable(descriptor, False)
        self._files[message.token] = MemoryFile(descriptor, message.token)

    def files_of(self, load: Load) -> dict[bytes, MemoryFile]:
        """Forgets all others, as the sender does."""
        self._files = {token: self._files[token] for token in load.shipment.files}
        return dict(self._files)
