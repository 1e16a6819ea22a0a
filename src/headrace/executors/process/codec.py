"""Blocks into shared memory and out again."""

from __future__ import annotations

from typing import Any

from headrace.data.blocks import Block, Failure
from headrace.data.keys import Keys, Positions
from headrace.executors.packing.format import (
    Slots,
    pack_failure,
    unpack_failure,
)
from headrace.executors.packing.reader import BlockReader
from headrace.executors.packing.writer import BlockWriter
from headrace.executors.process.portability import MemoryLayout, out_of_memory
from headrace.protocol.packed_blocks import DATA, PackedBlock
from headrace.support import _native


class SharedCodec:
    def __init__(self, memory: _native.Memory, layout: MemoryLayout) -> None:
        self.memory = memory
        self._layout = layout

    def prepare_thread(self) -> None:
        self.memory.place_arrays()

    def pack(self, block: Block, *, final: bool) -> PackedBlock:
        if isinstance(block, UnopenedBlock) and (packed := block.pass_on()):
            return packed
        block = block.opened()
        if isinstance(block, Failure):
            return pack_failure(block)
        try:
            return BlockWriter(self.memory, final=final).pack(block)
        except OSError as error:
            raise out_of_memory(error, self._layout) from None

    def receive(self, packed: PackedBlock) -> Block:
        return UnopenedBlock(self.memory, packed) if packed.kind == DATA else unpack_failure(packed)

    def deliver(self, packed: PackedBlock) -> list[Any]:
        if packed.kind != DATA:
            return self.receive(packed).rows()
        return BlockReader(self.memory, packed, for_consumer=True).block().rows()


class UnopenedBlock(Block):
    """Unpacked only when looked into, so a stage such as `take` passes it on untouched."""

    __slots__ = ("_block", "_length", "_memory", "_nbytes", "_packed")

    def __init__(self, memory: Slots, packed: PackedBlock) -> None:
        self._memory = memory
        self._packed: PackedBlock | None = packed
        self._length, self._nbytes = packed.length, packed.nbytes

    def __len__(self) -> int:
        return self._length

    @property
    def keys(self) -> Keys:  # type: ignore[override]
        return self.opened().keys

    def nbytes(self) -> int:
        return self._nbytes

    def rows(self) -> list[Any]:
        return self.opened().rows()

    def select(self, which: slice | Positions) -> Block:
        return self.opened().select(which)

    def opened(self) -> Block:
        if packed := self.pass_on():
            self._block = BlockReader(self._memory, packed, for_consumer=False).block()
        return self._block

    def pass_on(self) -> PackedBlock | None:
        packed, self._packed = self._packed, None
        return packed

    def __del__(self) -> None:
        if packed := self.pass_on():
            body, _, _, addresses = packed.contents
            for address in [body, *addresses] if isinstance(body, int) else addresses:
                self._memory.release(address)
