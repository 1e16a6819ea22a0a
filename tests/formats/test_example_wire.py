"""The parser against the protobuf library, on ordinary, odd and broken wire forms."""

import random
import struct

import numpy as np
import pytest
from tfrecord_writer import example, field, varint

from headrace.formats import _records

pytest.importorskip("google.protobuf")


@pytest.fixture(scope="module")
def sequence_example_class():
    """The message, declared here so that the comparison needs no TensorFlow."""
    from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

    Field = descriptor_pb2.FieldDescriptorProto
    file = descriptor_pb2.FileDescriptorProto(name="example.proto", syntax="proto3")

    def declare(owner, name, *fields, repeated=False):
        message = owner.add(name=name)
        label = Field.LABEL_REPEATED if repeated else Field.LABEL_OPTIONAL
        for number, (field_name, kind) in enumerate(fields, 1):
            typed = {"type_name": kind} if isinstance(kind, str) else {"type": kind}
            message.field.add(name=field_name, number=number, label=label, **typed)
        return message

    top = file.message_type
    declare(top, "Bytes", ("value", Field.TYPE_BYTES), repeated=True)
    declare(top, "Floats", ("value", Field.TYPE_FLOAT), repeated=True)
    declare(top, "Ints", ("value", Field.TYPE_INT64), repeated=True)
    feature = declare(top, "Feature", ("bytes", "Bytes"), ("floats", "Floats"), ("ints", "Ints"))
    feature.oneof_decl.add(name="kind")
    for member in feature.field:
        member.oneof_index = 0
    declare(top, "List", ("steps", "Feature"), repeated=True)
    for name, value in [("Features", "Feature"), ("Lists", "List")]:
        owner = declare(top, name, ("by", "ByEntry"), repeated=True)
        entry = declare(owner.nested_type, "ByEntry", ("key", Field.TYPE_STRING), ("value", value))
        entry.options.map_entry = True
    declare(top, "SequenceExample", ("context", "Features"), ("lists", "Lists"))
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("SequenceExample"))


def described(kind, values):
    return kind, ["nan" if value != value else value for value in values]


def by_protobuf(message_class, payload):
    from google.protobuf.message import DecodeError

    def values(feature, fallback=None):
        kind = feature.WhichOneof("kind")
        return described(kind or fallback, getattr(feature, kind).value if kind else [])

    try:
        message = message_class.FromString(payload)
    except DecodeError:
        return None
    row = {key: values(feature) for key, feature in message.context.by.items()}
    for key, listed in message.lists.by.items():
        kind = next(filter(None, (step.WhichOneof("kind") for step in listed.steps)), None)
        name = f"feature_lists/{key}" if key in row else key
        row[name] = [values(step, kind) for step in listed.steps]
    return row


def by_headrace(payload):
    def values(array):
        kind = {"object": "bytes", "float32": "floats", "int64": "ints", "bool": None}
        return described(kind[array.dtype.name], array.tolist())

    decoder = _records.PayloadDecoder(examples=True)
    if not decoder.add(payload):
        return None
    (row,) = decoder.take()
    return {
        key: values(item) if isinstance(item, np.ndarray) else [values(step) for step in item]
        for key, item in row.items()
    }


class Messages:
    """Random SequenceExamples. `oddness` is how often each part takes an unusual form."""

    def __init__(self, seed, oddness):
        self.random = random.Random(seed)
        self.oddness = oddness

    def odd(self):
        return self.random.random() < self.oddness

    def joined(self, parts):
        if self.odd():
            parts.append(self.unknown_field())
        if self.odd():
            self.random.shuffle(parts)
        return b"".join(parts)

    def unknown_field(self):
        number = self.random.choice([1, 2, 3, 4, 16, 2**29 - 1])
        group = varint(number << 3 | 3) + field(1, b"\xff") + varint(number << 3 | 4)
        numbers = [varint(number << 3 | wire) + b"\1" * n for wire, n in [(0, 1), (1, 8), (5, 4)]]
        return self.random.choice([*numbers, group, field(max(number, 4), b"\xff")])

    def some(self, make):
        return [make() for _ in range(self.random.choice([0, 1, 1, 2, 3, 12]))]

    def once(self, make):
        return [make() for _ in range(self.random.choice([0, 2, 3]) if self.odd() else 1)]

    def values(self, kind):
        if kind == 1:
            return self.some(lambda: field(1, self.random.randbytes(self.random.randrange(4))))
        if kind == 2:
            tag, values = b"\x0d", self.some(lambda: struct.pack("<f", self.random.gauss(0, 9)))
        else:
            bits = [1, 7, 8, 32, 63, 64]
            numbers = self.some(lambda: self.random.getrandbits(self.random.choice(bits)))
            tag, values = b"\x08", [varint(number) for number in numbers]
        return [tag + value for value in values] if self.odd() else [field(1, b"".join(values))]

    def value_list(self):
        kind = self.random.randint(1, 3)
        runs = self.once(lambda: self.values(kind))
        return field(kind, self.joined([part for run in runs for part in run]))

    def feature(self):
        return self.joined(self.once(self.value_list))

    def feature_list(self):
        return self.joined(self.some(lambda: field(1, self.feature())))

    def map(self, value):
        def entry():
            keys = self.once(
                lambda: field(1, self.random.choice(["a", "b", "é", "🌊", ""]).encode())
            )
            return field(1, self.joined(keys + self.once(lambda: field(2, value()))))

        return self.joined([entry() for _ in range(self.random.randrange(4))])

    def message(self):
        context = self.once(lambda: field(1, self.map(self.feature)))
        return self.joined(context + self.once(lambda: field(2, self.map(self.feature_list))))

    def mutated(self):
        data = bytearray(self.message())
        for _ in range(self.random.randint(1, 2)):
            at = self.random.randrange(len(data) + 1)
            flipped = bytes(byte ^ 1 << self.random.randrange(8) for byte in data[at : at + 1])
            data[at : at + 1] = self.random.choice(
                [flipped, flipped, self.random.randbytes(1), b""]
            )
        return bytes(data)


@pytest.mark.parametrize("oddness", [0, 0.05, 0.3])
def test_generated_messages(sequence_example_class, oddness):
    messages = Messages(1, oddness)
    for _ in range(1000):
        payload = messages.message()
        expected = by_protobuf(sequence_example_class, payload)
        assert expected is not None
        assert by_headrace(payload) == expected, payload


def test_mutated_messages(sequence_example_class):
    messages, accepted = Messages(2, 0.05), 0
    for _ in range(5000):
        payload = messages.mutated()
        expected = by_protobuf(sequence_example_class, payload)
        assert by_headrace(payload) == expected, payload
        accepted += expected is not None
    assert 500 < accepted < 4500


def holding(feature, key=b"k"):
    return field(1, field(1, field(1, key) + field(2, feature)))


def padded(value, size):
    """A varint that takes `size` bytes."""
    return bytes([value | 0x80, *[0x80] * (size - 2), 0])


def groups(depth):
    return b"\x23" * depth + b"\x24" * depth


KEYS = ["00", "80", "c080", "c2", "c280", "e08080", "e0a080", "ed9fbf", "eda080", "f08f8080"]
KEYS += ["f0908080", "f48fbfbf", "f4908080", "f8888080", "6161616161616161ff"]

EDGES = {
    "empty": b"",
    "field zero": b"\x02\x00",
    "field zero in a group": b"\x23\x00\x00\x24",
    "stray end of group": b"\x24",
    "unmatched end of group": b"\x23\x2c",
    "unfinished group": b"\x23",
    "wire type 6": b"\x26",
    "tag past 32 bits": varint(2**32 + 8) + b"\0",
    "length of 2**31": b"\x0a" + varint(2**31),
    "length of 2**64 - 1": b"\x0a" + varint(-1),
    "floats of 5 bytes": holding(field(2, field(1, bytes(5)))),
    "unfinished varint": holding(field(3, field(1, b"\x01\x80"))),
    "varint with spare bits": holding(field(3, field(1, b"\xff" * 9 + b"\x7f"))),
    "two examples": example({"a": [1], "b": [2]}) + example({"a": [3.0]}),
    "a million open groups": b"\x23" * 10**6,
    **{f"tag of {n} bytes": padded(0x0A, n) + b"\0" for n in (2, 5, 6, 10, 11)},
    **{f"length of {n} bytes": b"\x0a" + padded(0, n) for n in (2, 5, 6, 10, 11)},
    **{
        f"varint of {n} bytes at {at}": holding(
            field(3, field(1, bytes(at) + padded(1, n) + bytes(9)))
        )
        for n in (10, 11)
        for at in range(8)
    },
    **{f"{n} groups": groups(n) for n in (99, 100, 101)},
    **{f"{n} groups in a list": holding(field(3, groups(n))) for n in (95, 96, 97)},
    **{
        f"{n} groups in a step": b"\x12" + holding(field(1, field(3, groups(n))))[1:]
        for n in (94, 95, 96)
    },
    **{f"key {key}": holding(b"", bytes.fromhex(key)) for key in KEYS},
}


@pytest.mark.parametrize("name", EDGES)
def test_edges_of_the_wire_format(sequence_example_class, name):
    assert by_headrace(EDGES[name]) == by_protobuf(sequence_example_class, EDGES[name])
