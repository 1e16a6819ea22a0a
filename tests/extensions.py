"""A format and some operators as users would write them with `hr.ext`."""

import collections
import dataclasses
import random
import struct

import headrace as hr


def write_notes(path, notes):
    """Each note follows its length."""
    path.write_bytes(b"".join(struct.pack("<H", len(note)) + note for note in notes))


def notes_in(file):
    while head := file.read(2):
        yield file.read(*struct.unpack("<H", head)).decode()


def offsets_in(file):
    while head := file.read(2):
        yield file.tell() - 2
        file.seek(*struct.unpack("<H", head), 1)


def note_at(file, offset):
    file.seek(offset)
    return next(notes_in(file))


def note_files(folder, counts=(9, 0, 14, 6), damaged=False):
    for number, count in enumerate(counts):
        notes = [b"%d.%d" % (number, i) for i in range(count)]
        if damaged and count > 4:
            notes[4] = b"\xff"
        if not (path := folder / f"{number}.notes").exists():
            write_notes(path, notes)
    return folder / "*.notes"


def streamed(folder, **options):
    return hr.ext.stream_files(note_files(folder, **options), notes_in)


def indexed(folder, **options):
    return hr.ext.index_files(note_files(folder, **options), offsets_in, note_at)


@dataclasses.dataclass
class Held:
    recent: collections.deque = dataclasses.field(
        default_factory=lambda: collections.deque(maxlen=3)
    )
    counts: collections.Counter = dataclasses.field(default_factory=collections.Counter)
    seen: set = dataclasses.field(default_factory=set)


def several(state, number):
    """It gives up to three outputs, which are parts of its state."""
    state.counts[number % 5] += 1
    for _ in range(number % 4):
        state.recent.append(number + state.counts[number % 5])
        yield list(state.recent), number % 11 in state.seen
        state.seen.add(number % 11)


def the_rest(state):
    yield from sorted(state.counts.items())


def scanned(numbers):
    return hr.ext.scan(numbers, several, Held(), finish=the_rest)


def drawing(state, number):
    for _ in range(number % 3):
        state.recent.append(random.random())
        yield sum(state.recent)


SEEDED_SCAN = lambda: hr.ext.scan(hr.range(30), drawing, Held(), seed=0)  # noqa: E731

SCANS = {
    "scan": lambda: scanned(hr.range(30).shuffle().filter(lambda i: i % 7)),
    "scan past failures": lambda: scanned(
        hr.range(24).map(lambda i: i // bool(i % 6 < 4))
    ).skip_errors(9),
}

EXTENSION_CASES = {
    "stream_files": lambda folder: streamed(folder).shuffle(buffer=4).batch(3),
    "stream_files past failures": lambda folder: streamed(folder, damaged=True).skip_errors(9),
    "stream_files, by files": lambda folder: streamed(folder).shard(
        0, 2, remainder="keep", by="files"
    ),
    "index_files": lambda folder: indexed(folder).shuffle().batch(3),
    "index_files in pieces": lambda folder: indexed(folder).shuffle(buffer=4),
    "index_files past failures": lambda folder: indexed(folder, damaged=True).skip_errors(9),
}
