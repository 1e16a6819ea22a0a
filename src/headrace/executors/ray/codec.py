"""Blocks into Ray's object store and out again, laid out as in process mode.

All the arrays of a packed block are one object. What is in the store cannot be written to and may
be evicted, so whoever opens a block gets copies.
"""

from __future__ import annotations

import copyreg
import io
import pickle
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import numpy as np
import ray
from ray.exceptions import RayError

from headrace.data.blocks import Block, Failure
from headrace.executors.packing.format import Array, pack_failure, unpack_failure
from headrace.executors.packing.reader import BlockReader
from headrace.executors.packing.wire import from_wire, to_wire
from headrace.executors.packing.writer import BlockWriter
from headrace.executors.process.codec import UnopenedBlock
from headrace.executors.ray.words import in_rays_words
from headrace.protocol.losses import Lost
from headrace.protocol.packed_blocks import DATA, PackedBlock

# Up to here an object of its own would cost more than the copies that it saves.
LARGEST_CARGO_IN_MESSAGE = 64_000


class Cargo:
    """The arrays of one block, as bytes: at hand, in the store under `ref`, or both."""

    def __init__(self, ref: Any = None, parts: list[Any] | None = None) -> None:
        self.ref = ref
        self.parts: list[Any] = parts or []

    @property
    def is_small(self) -> bool:
        return sum(map(len, self.parts)) <= LARGEST_CARGO_IN_MESSAGE

    def fetch(self) -> None:
        if self.ref is not None and not self.parts:
            try:
                self.parts = ray.get(self.ref)
            except RayError as error:
                how = f"was lost ({in_rays_words(error)})"
                raise Lost("A finished block", how, "before it was read", {}) from None

    def empty(self, size: int, /) -> Array:
        return np.empty(size, np.uint8)

    def share(self, arrays: list[Array], /) -> list[int]:
        first = len(self.parts)
        self.parts += [np.ascontiguousarray(array).reshape(-1).view(np.uint8) for array in arrays]
        return list(range(first, len(self.parts)))

    def adopt(
        self, addresses: list[int], dtype: np.dtype[Any], shape: Sequence[int], /
    ) -> list[Array]:
        return [np.ndarray(shape, dtype, self.parts[address]).copy() for address in addresses]

    def release(self, address: int, /) -> None:
        """Ray frees the object with its last reference."""


def _raise(lost: Lost) -> NoReturn:
    raise lost


class StoreCodec:
    """Unless it `puts` a packed block's cargo, that must be sent before user code can change it."""

    def __init__(self, *, puts: bool, on_lost: Callable[[Lost], NoReturn] = _raise) -> None:
        self._puts = puts
        self._on_lost = on_lost

    def prepare_thread(self) -> None:
        pass

    def pack(self, block: Block, *, final: bool) -> PackedBlock:
        if isinstance(block, _StoredBlock) and (packed := block.pass_on()):
            return packed._replace(contents=(packed.contents, block.cargo))
        block = block.opened()
        if isinstance(block, Failure):
            return pack_failure(block)
        cargo = Cargo()
        packed = BlockWriter(cargo).pack(block)
        if cargo.is_small:
            cargo.parts = [part.tobytes() for part in cargo.parts]
        elif self._puts:
            cargo = Cargo(ray.put(cargo.parts))
        return packed._replace(contents=(packed.contents, cargo))

    def receive(self, packed: PackedBlock) -> Block:
        return (
            _StoredBlock(packed, self._on_lost) if packed.kind == DATA else unpack_failure(packed)
        )

    def deliver(self, packed: PackedBlock) -> list[Any]:
        if packed.kind != DATA:
            return self.receive(packed).rows()
        contents, cargo = packed.contents
        cargo.fetch()
        rows = (
            BlockReader(cargo, packed._replace(contents=contents), for_consumer=True).block().rows()
        )
        cargo.ref, cargo.parts = None, []  # the consumer keeps the block until its rows are gone
        return rows


def cargo_of(packed: PackedBlock | None) -> Cargo | None:
    return packed.contents[1] if packed is not None and packed.kind == DATA else None


class _StoredBlock(UnopenedBlock):
    __slots__ = ("_on_lost", "cargo")

    def __init__(self, packed: PackedBlock, on_lost: Callable[[Lost], NoReturn]) -> None:
        contents, self.cargo = packed.contents
        self._on_lost = on_lost
        super().__init__(self.cargo, packed._replace(contents=contents))

    def opened(self) -> Block:
        try:
            self.cargo.fetch()
        except Lost as lost:
            self._on_lost(lost)
        block = super().opened()
        self.cargo.ref, self.cargo.parts = None, []
        return block


def seal(messages: Sequence[Any]) -> tuple[bytes, list[Cargo]]:
    """Messages as bytes, and the large cargo that they refer to, which must travel beside them."""
    stream, large = io.BytesIO(), list[Cargo]()

    def reduce(cargo: Cargo) -> tuple[Any, ...]:
        if cargo.ref is None and cargo.is_small:
            return Cargo, (None, cargo.parts)
        large.append(cargo)
        return _cargo_at, (len(large) - 1,)

    pickler = pickle.Pickler(stream, 5)
    pickler.dispatch_table = {**copyreg.dispatch_table, Cargo: reduce}
    pickler.dump(list(map(to_wire, messages)))
    return stream.getvalue(), large


def sealed(messages: Sequence[Any]) -> tuple[bytes, list[Any]]:
    """For messages whose large cargo is all in the store."""
    data, large = seal(messages)
    return data, [cargo.ref for cargo in large]


def unseal(data: bytes, refs: list[Any]) -> list[Any]:
    unpickler = _Unsealer(io.BytesIO(data))
    unpickler.refs = refs
    return list(map(from_wire, unpickler.load()))


def _cargo_at(index: int) -> NoReturn:
    raise pickle.UnpicklingError("only unseal() knows where a message's cargo is")


class _Unsealer(pickle.Unpickler):
    refs: list[Any]

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == (__name__, _cargo_at.__name__):
            refs = self.refs  # a cycle through `self` would keep the objects in the store
            return lambda index: Cargo(refs[index])
        return super().find_class(module, name)
