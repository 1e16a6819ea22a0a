"""The codec for blocks that stay within one process."""

from typing import Any

from headrace.data import trees
from headrace.data.blocks import Block, Failure, Rows
from headrace.protocol.packed_blocks import DATA, FAILURE, PackedBlock
from headrace.support import _native


class LocalCodec:
    """Within a process a block is its own packed form. Only the consumer's elements are copied, and
    only where something else can still reach them."""

    def pack(self, block: Block, *, final: bool) -> PackedBlock:
        if isinstance(block, Failure):
            return PackedBlock(1, 0, FAILURE, block)
        if final:
            rows = block.rows()
            _native.own(rows, trees.copy_other)
            block = Rows(rows, block.keys)
        return PackedBlock(len(block), block.nbytes(), DATA, block)

    def receive(self, packed: PackedBlock) -> Block:
        block: Block = packed.contents
        return block

    def deliver(self, packed: PackedBlock) -> list[Any]:
        return self.receive(packed).rows()

    def prepare_thread(self) -> None:
        pass
