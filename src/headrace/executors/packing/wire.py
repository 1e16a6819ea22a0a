"""The frequent messages as plain tuples, which pickle several times faster than named ones."""

from typing import Any

from headrace.protocol.messages import Delivery, Output, Pull, Stalled, Start, Taken
from headrace.protocol.packed_blocks import PackedBlock

_FREQUENT: tuple[Any, ...] = (Output, Delivery, Pull, Start, Taken, Stalled)
_CODES = {kind: code for code, kind in enumerate(_FREQUENT)}

_new = tuple.__new__


def to_wire(message: Any) -> Any:
    kind = type(message)
    if kind not in _CODES:
        return message
    fields = [_CODES[kind], *message]
    if kind is Output:
        fields[2] = list(map(tuple, message.blocks))
    elif kind is Delivery and message.packed is not None:
        fields[2] = tuple(message.packed)
    return fields


def from_wire(fields: Any) -> Any:
    if type(fields) is not list:
        return fields
    kind = _FREQUENT[fields.pop(0)]
    if kind is Output:
        fields[1] = [_new(PackedBlock, packed) for packed in fields[1]]
    elif kind is Delivery and fields[1] is not None:
        fields[1] = _new(PackedBlock, fields[1])
    return _new(kind, fields)
