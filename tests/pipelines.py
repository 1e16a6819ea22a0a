"""A small pipeline for each operator and each way through it, for the conformance tests.

`test_stored.py` has states and caches that a release wrote for these. So add cases, and leave those
that are here as they are, down to the names in their functions.
"""

import asyncio
import collections
import dataclasses
import gzip
import itertools
import random

import numpy as np
from extensions import EXTENSION_CASES, SCANS, SEEDED_SCAN
from support import NUMPY_2
from table_files import TABLE_CASES, jsonls, large_groups
from tar_files import SHARD_CASES
from tfrecord_writer import example, write_tfrecord

import headrace as hr

Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass(frozen=True)
class Step:
    state: np.ndarray
    reward: float


@dataclasses.dataclass
class Opaque:
    """With its own pickling it is no container."""

    value: object

    def __reduce__(self):
        return Opaque, (self.value,)


class Squares:
    def __len__(self):
        return 50

    def __getitem__(self, index):
        return index * index


class ManySquares(Squares):
    def __getitems__(self, indices):
        return [self[index] for index in indices]


class Letters:
    def __iter__(self):
        return iter("headrace")


class Counter:
    """An iterator with a state of its own."""

    def __init__(self, stop=30):
        self.i, self.stop = 0, stop

    def __iter__(self):
        return self

    def __next__(self):
        if self.i == self.stop:
            raise StopIteration
        self.i += 1
        return self.i

    def state_dict(self):
        return {"i": self.i}

    def load_state_dict(self, state):
        self.i = state["i"]


class RunningSum(Counter):
    def __init__(self, elements):
        super().__init__()
        self.elements = elements

    def __next__(self):
        self.i += next(self.elements) + next(self.elements)
        return self.i


def record(i):
    return {"x": np.full(3, i, np.float32), "id": i, "tag": f"t{i % 3}"}


def records():
    return hr.range(100).map(record)


def stream():
    return hr.generate(lambda: map(record, range(100)))


def table():
    return hr.arrays({"x": np.arange(300.0).reshape(100, 3), "id": np.arange(100)})


def episodes():
    return hr.range(6).map(lambda n: hr.Episode([record(i) for i in range(n)], {"n": n}))


async def double(x):
    await asyncio.sleep(0)
    return 2 * x


async def count_up(stop=20):
    for i in range(stop):
        await asyncio.sleep(0)
        yield {"i": i}


def reusing_its_buffer():
    element = {"small": np.zeros(2), "large": np.zeros(10_000), "seen": [], "step": Opaque([0])}
    for i in range(12):
        element["small"][:] = element["large"][:] = element["step"].value[0] = i
        element["seen"].append(i)
        yield element


def fails_on_sevens(x):
    if np.any(np.asarray(x) % 7 == 0):
        raise ValueError("a seven")
    return x


def failing_after(n):
    yield from range(n)
    raise ValueError("no more")


def odd_values():
    wide = np.arange(40_000.0).reshape(200, 200)
    return [
        *(None, True, 2**70, -1.5, 2j, "text", b"by\0tes\0", bytearray(b"a"), (), {}, [], {1, 2}),
        *(np.float16(1), np.bool_(True), np.str_("a"), np.datetime64("2020-01-01"), np.array(3)),
        *(np.zeros((0, 3)), wide, wide.T, wide[::2, ::-1], np.arange(3, dtype=">i4")),
        np.array([1, "a", None], object),
        np.array(["ab", "c"]),
        np.array(["ab", "c"], "T" if NUMPY_2 else "U"),
        np.zeros(2, [("a", "i2"), ("b", "f8", (2,))]),
        np.array([1, 2], "m8[s]"),
        np.ma.masked_array([1, 2], [False, False]),
        collections.OrderedDict(b=1, a=wide),
        collections.defaultdict(list, a=[1]),
        Pair(wide, [wide[0], {"deep": wide}]),
        Step(np.ones(2), 0.5),
        Opaque(wide),
        {1: "int key", ("a", 2): "tuple key"},
    ]


def tfrecords(folder, compression=None):
    for file in range(3):
        rows = [{"x": [float(i), 0.5], "id": [100 * file + i]} for i in range(40 * file)]
        if not (path := folder / f"{file}.tfrecord").exists():
            write_tfrecord(path, map(example, rows), compression)
    features = {"x": hr.Feature("float32", (2,)), "id": hr.Feature("int64")}
    return hr.tfrecord(folder / "*.tfrecord", features)


def files_of(folder):
    tfrecords(folder, "zlib")
    return hr.files(folder / "*")


def document(i):
    size = (i * 7 + i // 3) % 9
    return {"tokens": np.arange(size, dtype=np.int16) + 10 * i, "loss": [i % 2 == 0] * size}


def documents(n=45):
    return hr.range(n).map(document)


def size_of(document):
    return len(document["tokens"])


def jitter(x, rng):
    return x, rng.random()


def series():
    rows = hr.range(40).map(lambda i: {"id": i % 3, "t": -i, "note": str(i)})
    return hr.series(rows.filter(lambda row: row["t"] % 11), by="id", time="t", gap=3)


CASES = {
    "range": lambda: hr.range(5, 500, 3),
    "empty": lambda: hr.range(0).shuffle().map(str).batch(2).window(2).repeat(2),
    "source of odd values": lambda: hr.source(odd_values()),
    "source of odd values, each many times": lambda: hr.source(odd_values()).flat_map(
        lambda value: [{"value": value}] * 3
    ),
    "source with []": lambda: hr.source(Squares()).shuffle(),
    "source with __getitems__": lambda: hr.source(ManySquares()).shuffle().batch(8),
    "source of an iterable": lambda: hr.source(Letters()),
    "arrays": table,
    "arrays of images": lambda: hr.arrays(np.arange(2e5).reshape(20, 100, 100)).shuffle().batch(3),
    "arrays of text": lambda: hr.arrays((np.array(["a", "bc", ""]), ["x\0", "y", "z"])).batch(2),
    "generate": stream,
    "generate, async": lambda: hr.generate(count_up).batch(3),
    "generate, reusing a buffer": lambda: hr.generate(reusing_its_buffer),
    "concat": lambda: hr.concat([records(), hr.range(0), hr.range(9)]).shuffle().random_map(jitter),
    "concat of streams": lambda: hr.concat([stream(), records()]).random_map(jitter).batch(7),
    "mix": lambda: (
        hr.mix([hr.range(5).shuffle(), hr.range(10, 13)], [2, 1]).take(30).random_map(jitter)
    ),
    "mix of columns": lambda: hr.mix({"a": table(), "b": table().shuffle()}).batch(4).take(9),
    "mix of streams": lambda: hr.mix(
        {"a": hr.generate(Letters), "b": hr.range(9).shuffle().filter(bool), "c": hr.range(2)},
        [3, 4, 1],
    ).take(36),
    "mix past failures": lambda: (
        hr.mix([hr.generate(Counter).map(fails_on_sevens), hr.range(9).map(fails_on_sevens)])
        .skip_errors(99)
        .take(30)
    ),
    "mix, filtered and packed": lambda: (
        hr.mix({"a": documents(9).shuffle(), "b": documents().filter(size_of)})
        .filter(lambda d: size_of(d) != 3)
        .pack(11)
        .take(25)
    ),
    "mix, filtered and shuffled": lambda: (
        hr.mix({"a": hr.range(9), "b": hr.generate(Counter)})
        .filter(bool)
        .shuffle(buffer=4)
        .take(30)
    ),
    "bucket": lambda: documents().shuffle().bucket(size_of, [3, 8], [4, 2, 9]),
    "bucket past failures": lambda: (
        hr.range(1, 45)
        .filter(lambda i: i % 5)
        .map(fails_on_sevens)
        .bucket(lambda i: 12 // (i % 4), [5], [3, 4])
        .skip_errors(99)
    ),
    "bucket of a padded shard": lambda: (
        (documents(20).shard(2, 3, remainder="pad").repeat().bucket(size_of, [4], [3, 2]).unbatch())
        .batch(4, pad=0, mask="valid")
        .take(5)
    ),
    "pack": lambda: documents().shuffle().pack(10).random_map(jitter),
    "pack, split": lambda: documents(25).filter(size_of).pack(3, split=True).random_map(jitter),
    "pack past failures": lambda: (
        hr.range(50).map(fails_on_sevens).map(document).pack(7).skip_errors(99)
    ),
    "pack, split, past failures": lambda: (
        hr.range(30).map(fails_on_sevens).map(document).pack(5, split=True).skip_errors(99)
    ),
    "pack of a padded shard": lambda: (
        documents(23).shard(2, 3, remainder="pad").repeat().pack(12).batch(2, mask="valid").take(5)
    ),
    "zip": lambda: hr.zip([table(), table().shuffle()]).shuffle(1),
    "zip of streams": lambda: hr.zip({"a": stream(), "b": hr.range(7).repeat()}, strict=False),
    "map": lambda: records().map(lambda r: Step(r["x"], float(r["id"]))),
    "map of a stream": lambda: stream().map(lambda r: Pair(r["x"], r["tag"])),
    "map, batched": lambda: table().shuffle().map(lambda r: (r["x"] * 2, r["id"]), batched=True),
    "map, batched, of rows": lambda: records().map(lambda r: r, batched=True),
    "map, batched, of unlike rows": lambda: hr.source([1, 2.5, [1, 2], [3], np.int8(4), 5]).map(
        lambda x: x * 2, batched=True
    ),
    "map, concurrent": lambda: records().map(lambda r: r["id"], concurrency=5).batch(3),
    "map, narrow": lambda: hr.range(60).map(str, concurrency=2).map(int).batch(4),
    "map, at a rate": lambda: hr.range(30).map(double, concurrency=4, rate=2000),
    "map, async": lambda: hr.range(60).map(double, concurrency=8, retries=1, timeout=30),
    "map, async, batched": lambda: hr.range(60).map(double, batched=True, concurrency=3),
    "random_map": lambda: stream().random_map(jitter).random_map(jitter),
    "filter": lambda: records().filter(lambda r: r["id"] % 30 < 4),
    "filter, batched": lambda: table().filter(lambda r: r["id"] % 3 == 0, batched=True).batch(4),
    "filter, indexed": lambda: records().filter(lambda r: r["id"] % 3, indexed=True).shuffle(),
    "filter, indexed, batched": lambda: table().filter(
        lambda r: r["id"] > 70, batched=True, indexed=True
    ),
    "episodes": lambda: episodes().map(lambda e: hr.stitch([e[::-1], e[:1]])).shuffle(),
    "episodes, nested": lambda: episodes().flat_map(lambda e: hr.source(e).shuffle()),
    "anchors": lambda: hr.anchors(episodes(), where=lambda e: e["id"] % 2 == 0).random_map(jitter),
    "steps": lambda: hr.steps(episodes().filter(len)).shuffle().batch(4),
    "steps with offsets": lambda: hr.steps(
        episodes(), {"x": [[-1, 0], [1, 9]], "tag": 1}
    ).shuffle(),
    "flat_map": lambda: hr.range(30).flat_map(lambda n: (record(i) for i in range(n % 7))),
    "flat_map of a stream": lambda: stream().flat_map(lambda r: r["x"]).random_map(jitter),
    "flat_map of datasets": lambda: hr.range(9).flat_map(lambda n: hr.range(n).shuffle()),
    "flat_map, async": lambda: hr.range(5).flat_map(count_up),
    "interleave": lambda: hr.range(5).interleave(lambda n: map(record, range(9 * n))).batch(4),
    "interleave, refilled": lambda: (
        hr.range(20).filter(bool).interleave(lambda n: range(n % 6), cycle=3, run=2)
    ),
    "interleave, endless": lambda: hr.range(3).interleave(itertools.count).take(200),
    "interleave of iterators with a state": lambda: hr.range(9).interleave(Counter, 3, 2),
    "interleave, failing": lambda: (
        hr.range(15).map(fails_on_sevens).interleave(failing_after, 4).skip_errors(99)
    ),
    "flat_map, failing": lambda: (
        hr.range(9).filter(bool).flat_map(lambda n: hr.generate(lambda: failing_after(n % 3)))
    ).skip_errors(8),
    "flat_map of iterators with a state": lambda: hr.range(7).flat_map(Counter),
    "generate, with a state": lambda: hr.generate(Counter).filter(lambda i: i % 3).batch(2),
    **SCANS,
    "transform, with a state": lambda: hr.range(60).filter(lambda i: i % 3).transform(RunningSum),
    "filters in a row": lambda: (
        hr.range(40).filter(lambda i: i % 2).map(int, concurrency=2).filter(lambda i: i % 3)
    ).filter(lambda i: i % 5),
    "unbatch between filters": lambda: (
        hr.range(12).filter(bool).map(lambda n: np.arange(n % 5)).unbatch().filter(bool)
    ),
    "shard": lambda: records().shuffle().shard(1, 3, remainder="keep").random_map(jitter),
    "shard, padded": lambda: records().shard(2, 3, remainder="pad").batch(8, mask="valid"),
    "shard of a stream": lambda: stream().shard(0, 3, remainder="drop"),
    "shard of a stream, padded": lambda: (
        records().filter(bool).shard(5, 7, remainder="pad").repeat(2).batch(4, mask="valid")
    ),
    "shard of windows": lambda: records().window(3, 1, 1, True).shard(2, 3, remainder="pad"),
    "shuffle, buffered by changing bytes": lambda: (
        hr.range(150).map(lambda i: b"x" * (i * 37 % 90 * (1 + i // 50) ** 2)).shuffle(buffer="4kB")
    ),
    "shuffle past failures": lambda: (
        hr.range(60).map(fails_on_sevens).shuffle(buffer=5).skip_errors(9)
    ),
    "skip past failures": lambda: hr.generate(Counter).map(fails_on_sevens).skip(9).skip_errors(9),
    "window by key, with gaps": lambda: table().window(2, 5, key=lambda r: r["id"] // 7),
    "windows between failures": lambda: (
        hr.generate(lambda: range(90)).map(lambda i: i // (i % 23)).window(2, 3, 2).skip_errors(50)
    ),
    "skip_errors of batches": lambda: (
        hr.range(90).filter(bool).map(lambda i: i // (i % 17)).batch(4).skip_errors(9)
    ),
    "shuffle": lambda: hr.range(3000).shuffle(3).batch(100),
    "shuffle, buffered": lambda: stream().shuffle(buffer=16).map(lambda r: r["id"]),
    "shuffle, buffered by bytes": lambda: table().shuffle(buffer="3kB"),
    "shuffle of pieces": lambda: hr.range(9).flat_map(range).shuffle(buffer=2),
    "split": lambda: records().shuffle().split([0.7, 0.3])[1],
    "repeat": lambda: hr.range(9).shuffle().repeat(3).random_map(jitter).shuffle(),
    "repeat of a stream": lambda: stream().shuffle(buffer=5).repeat().take(250).random_map(jitter),
    "repeat of a filter": lambda: hr.range(9).shuffle().filter(bool).repeat(3).batch(5),
    "epoch": lambda: hr.range(9).shuffle().filter(bool).epoch(4).random_map(jitter),
    "take and skip": lambda: records().skip(10).take(20),
    "take and skip of a stream": lambda: records().filter(bool).skip(10).take(20),
    "enumerate": lambda: table().shuffle().enumerate().batch(9),
    "enumerate of a stream": lambda: table().filter(lambda r: r["id"] % 2).enumerate(),
    "slice": lambda: records()[90:5:-4],
    "indices": lambda: records()[[3, 3, -1, 50]].random_map(jitter),
    "batch": lambda: records().batch(16).shuffle(),
    "batch, dropping": lambda: stream().batch(16, drop_remainder=True).batch(2),
    "batch, padded": lambda: hr.range(20).map(lambda n: [1] * (n % 5)).batch(3, pad=-1),
    "batch, collated": lambda: records().filter(bool).batch(8, collate=tuple),
    "unbatch": lambda: records().batch(7).unbatch().random_map(jitter),
    "window": lambda: table().window(5, 2, 3).shuffle().take(9),
    "window of rows": lambda: records().window(5, shift=1).batch(2, pad=0),
    "window of a stream": lambda: stream().window(3, shift=5, drop_remainder=True),
    "window by key": lambda: table().window(4, shift=1, key=lambda r: r["id"] // 10),
    "transform": lambda: records().transform(itertools.pairwise).map(lambda pair: pair[1]),
    "skip_errors": lambda: hr.range(50).map(fails_on_sevens).skip_errors(8).batch(4),
    "skip_errors, batched": lambda: hr.range(50).map(fails_on_sevens, batched=True).skip_errors(8),
    "skip_errors of groups": lambda: (
        hr.range(50).map(fails_on_sevens).window(3, shift=2).skip_errors(50)
    ),
    "cache": lambda: stream().map(lambda r: (r["x"], r["id"])).cache().shuffle().batch(8),
    "cache of odd values": lambda: hr.source([1, 2, *odd_values()]).cache().shuffle(),
    "cache of a cache": lambda: hr.range(9).filter(bool).cache().shuffle().epoch(1).cache(),
    "take_while": lambda: hr.range(20).repeat().enumerate().take_while(lambda pair: pair[0] < 25),
    "take_while past failures": lambda: (
        hr.range(40).map(fails_on_sevens).take_while(lambda i: 20 // (i - 3)).skip_errors(5)
    ),
    "mix until the first end": lambda: hr.mix(
        [hr.range(9).shuffle(), hr.range(10, 13).repeat()], [2, 1], stop="first"
    ).random_map(jitter),
    "mix of all": lambda: hr.mix([hr.range(9).shuffle(), hr.range(10, 13)], stop="all").batch(2),
    "mix of all, of streams past failures": lambda: hr.mix(
        {"a": hr.generate(Letters), "b": hr.range(16).map(fails_on_sevens), "c": hr.range(2)},
        stop="all",
    ).skip_errors(3),
    "window, contiguous": lambda: (
        hr.concat([hr.range(12)[np.arange(12) != 4], hr.range(12, 17).repeat(2)])
        .map(fails_on_sevens)
        .skip_errors(9)
        .window(3, 1, key=lambda i: i // 10, contiguous=True)
    ),
    "window, contiguous, past failures": lambda: (
        (hr.range(4).flat_map(lambda n: hr.range(3 * n).filter(lambda i: i != 3)))
        .map(fails_on_sevens)
        .window(2, 1, contiguous=True)
        .skip_errors(9)
    ),
    "bucket, of one shape": lambda: documents(20).bucket(
        size_of, [4, 9], tokens=20, pad_to="boundary", mask="valid"
    ),
    "bucket, of whole batches, past failures": lambda: (
        documents(30).bucket(size_of, [3, 8], tokens=15, drop_remainder=True).skip_errors(9)
    ),
    "pack, padded": lambda: documents(12).pack(10, pad={"tokens": -1}),
    "sample by weight": lambda: hr.range(9).sample(14, weights=np.arange(9)).random_map(jitter),
    "sample without replacement, past failures": lambda: (
        hr.range(20).map(fails_on_sevens).sample(15, weights=np.arange(20), replace=False)
    ).skip_errors(3),
    "sample by class": lambda: hr.range(30).sample(balance=lambda i: i < 4).shard(1, 2).batch(4),
    "split by key": lambda: hr.range(40).split([0.5, 0.5], key=lambda i: i // 3)[0].shuffle(),
    "split of a stream": lambda: hr.range(30).filter(bool).split([0.5, 0.5], key=str)[1],
    "split in order": lambda: hr.range(12).split([5, 7], shuffle=False)[1],
    "series": lambda: series().shuffle().map(lambda episode: episode[1:]),
    "steps of series": lambda: (
        hr.steps(
            series().map(lambda episode: episode[1:]), {"t": [-1, 1], "note": 0}, complete=True
        )
        .shuffle()
        .batch(3)
    ),
    "steps with a limit, within seams": lambda: hr.steps(
        series().map(lambda episode: hr.stitch([episode] * 2)), {"t": [0, 3]}, seams=False, limit=4
    ).shuffle(buffer=5),
}


def filmed(number):
    files = [b"P5 4 2 255 " + bytes(range(t, 240, 30)) for t in range(number, 2 * number + 1)]
    episode = hr.Episode({"camera": hr.frames(files)}).replace({"task": f"task {number}"})
    return episode.resize((3, 3), fit="pad")


def cropped(sample, rng):
    values, _ = sample
    return values["task"], hr.resize(values["camera"], (2, 2), box=hr.random_box((3, 3), rng))


def video_pool(folder):
    from episodes import lerobot_files

    if not (folder / "robot").exists():
        lerobot_files.write_dataset(folder / "robot", "v3.0", [5, 14, 1])
    episodes = hr.lerobot(folder / "robot").map(lambda episode: episode.resize((4, 6)))
    return hr.steps(episodes, {lerobot_files.CAMERA: [-1, 0]}).shuffle(buffer=3)


def in_a_local_cache(folder):
    tfrecords(folder)
    return hr.tfrecord(f"local://{folder}/*.tfrecord", local_cache=folder / "fetched")


def by_files(dataset):
    return dataset.shard(0, 2, by="files", remainder="keep")


FILE_CASES = {
    "scaled frames": lambda folder: hr.steps(
        hr.range(5).map(filmed), {"camera": [-1, 0], "task": 0}
    ).random_map(cropped),
    "scaled frames on disk": lambda folder: (
        hr.steps(hr.range(5).map(filmed).cache(folder / "c"), {"camera": [0, 1]}).shuffle().batch(2)
    ),
    "pool of video": video_pool,
    **TABLE_CASES,
    **SHARD_CASES,
    **EXTENSION_CASES,
    "files": files_of,
    "cache on disk": lambda folder: documents(30).filter(size_of).cache(folder / "c").shuffle(),
    "mix of files": lambda folder: hr.mix([tfrecords(folder), hr.range(3)], [5, 1]).take(36),
    "tfrecord": lambda folder: tfrecords(folder).repeat(2).random_map(jitter).batch(7),
    "tfrecord, filtered": lambda folder: tfrecords(folder).filter(lambda r: r["id"] % 9 < 4),
    "tfrecord, joined": lambda folder: hr.zip(
        [hr.concat([hr.range(3), tfrecords(folder)]).take(50), tfrecords(folder).window(3, 2)],
        strict=False,
    ).enumerate(),
    "tfrecord, sharded": lambda folder: tfrecords(folder).shard(1, 2).batch(7),
    "tfrecord, by files": lambda folder: by_files(tfrecords(folder)).random_map(jitter).batch(4),
    "tfrecord, permuted and by files": lambda folder: by_files(
        tfrecords(folder, "gzip").shuffle(buffer=4).filter(lambda r: r["id"] % 3)
    ),
    "files, by files": lambda folder: by_files(files_of(folder).shuffle().interleave(hr.tfrecord)),
    "tfrecord, in a local cache": lambda folder: in_a_local_cache(folder).shuffle().batch(9),
    "tfrecord, shuffled": lambda folder: tfrecords(folder).shuffle().batch(7),
    "tfrecord, files permuted": lambda folder: tfrecords(folder).shuffle(buffer=4),
    "tfrecord, compressed": lambda folder: tfrecords(folder, "gzip").random_map(jitter),
    "tfrecord, interleaved": lambda folder: files_of(folder).interleave(hr.tfrecord),
    "tfrecord, mixed to the end": lambda folder: hr.mix(
        [tfrecords(folder), tfrecords(folder).take(3)], stop="all"
    ).batch(9),
    "tfrecord, contiguous windows": lambda folder: (
        tfrecords(folder).filter(lambda r: r["id"] % 30).window(9, contiguous=True)
    ),
    "parquet, contiguous windows": lambda folder: (
        large_groups(folder).map(lambda r: r["id"]).window(4, 3, contiguous=True)
    ),
    "jsonl, compressed, contiguous windows": lambda folder: jsonls(folder, gzip.compress).window(
        4, 3, contiguous=True
    ),
}


def drawn(x):
    return x, random.random(), np.random.random()


def draws(stop=12):
    for i in random.sample(range(stop), stop):
        yield drawn(i)


def now_and_then(x):
    return random.random() < 0.6


class DrawingCounter(Counter):
    def __next__(self):
        return drawn(super().__next__())


class DrawingSum(RunningSum):
    def __next__(self):
        return random.random(), super().__next__(), random.random()


def between_draws(elements):
    while True:
        before = random.random()
        if not (some := list(itertools.islice(elements, random.randint(1, 3)))):
            return
        yield before, some, random.random()


def some_steps(episode):
    return np.random.random(len(episode)) < 0.6


# Threads refuse these, as they share the global generators.
SEEDED_CASES = {
    "map": lambda: hr.range(20).shuffle().map(drawn, seed=0),
    "collate": lambda: hr.range(20).shuffle().batch(3, collate=drawn, seed=0),
    "collate of a stream": lambda: hr.range(20).filter(bool).batch(3, collate=drawn, seed=0),
    "filter": lambda: hr.range(40).map(abs).filter(now_and_then, seed=0).filter(bool),
    "filter past failures": lambda: (
        hr.generate(Counter).filter(lambda i: fails_on_sevens(i) and now_and_then(i), seed=0)
    ).skip_errors(9),
    "filter, indexed": lambda: hr.range(40).filter(now_and_then, indexed=True, seed=0).shuffle(),
    "generate": lambda: hr.generate(draws, seed=0),
    "generate, with a state": lambda: hr.generate(lambda: DrawingCounter(12), seed=0),
    "flat_map": lambda: hr.range(6).flat_map(draws, seed=0),
    "flat_map of lists": lambda: hr.range(6).flat_map(lambda n: list(draws(n)), seed=0),
    "flat_map of datasets": lambda: hr.range(6).flat_map(
        lambda n: hr.source(list(draws(n))), seed=0
    ),
    "interleave": lambda: hr.range(6).interleave(draws, 3, 2, seed=0).shuffle(buffer=3),
    "interleave, with a state": lambda: hr.range(6).interleave(DrawingCounter, seed=0),
    "transform": lambda: hr.range(30).transform(between_draws, seed=0),
    "scan": SEEDED_SCAN,
    "transform, with a state": lambda: hr.range(30).transform(DrawingSum, seed=0),
    "transform after draws with no seed": lambda: (
        hr.range(30).map(lambda i: drawn(i)[0]).transform(between_draws, seed=0)
    ),
    "bucket": lambda: hr.range(30).bucket(lambda _: random.randrange(3), [1], [2, 4], seed=0),
    "window": lambda: hr.range(30).window(3, 2, key=now_and_then, seed=0),
    "take_while": lambda: hr.range(99).take_while(lambda i: i < 3 or random.random() < 0.9, seed=0),
    "anchors": lambda: hr.anchors(episodes(), where=some_steps, seed=0).shuffle(),
    "steps": lambda: hr.steps(episodes(), {"id": [0, 1]}, where=some_steps, seed=0).shuffle(),
    "serial stages in a row": lambda: (
        (hr.range(60).bucket(lambda _: random.randrange(3), [1], [1, 2], seed=0).map(len))
        .transform(between_draws, seed=0)
        .batch(2, collate=drawn, seed=0)
    ),
}


def build(case, folder):
    """Anew at each call, so that a loader makes the pre-passes itself."""
    return CASES[case]() if case in CASES else FILE_CASES[case](folder)
