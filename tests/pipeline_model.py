"""Random pipelines, each beside a model of it in plain Python.

A model is a function from an epoch to a list of (key, value). It shares only the hash, the
permutation and the order of a mix with the library; other tests pin those.
"""

import dataclasses
import itertools
import threading
from collections.abc import Callable

import numpy as np

import headrace as hr
from headrace.data.keys import hash_ints
from headrace.graph.node import ENDLESS
from headrace.operators.mixing.order import Order
from headrace.support import _native


@dataclasses.dataclass
class Modelled:
    dataset: hr.Dataset
    model: Callable
    text: str
    random_stages: int = 0
    repeats: int = 0
    pinned: bool = True
    has_pieces: bool = False
    """Whether a buffered shuffle would permute the inputs of an expansion."""

    reshuffled: bool = False
    """Whether a shuffle that is not pinned comes before, so that a cut may be refused."""

    def then(self, text, dataset, model, **changes):
        changes.setdefault("has_pieces", self.has_pieces)
        return dataclasses.replace(
            self, dataset=dataset, model=model, text=f"{self.text}.{text}", **changes
        )

    def random(self, text, dataset, model):
        stages = self.random_stages + 1
        reshuffled = self.reshuffled or text.startswith("shuffle")
        return self.then(
            text, dataset, model, random_stages=stages, pinned=False, reshuffled=reshuffled
        )

    @property
    def indexed(self):
        return isinstance(self.dataset, hr.Indexed)


def extend(key, part):
    return _native.mix(key, part) | 2**63


def checksum(values):
    return sum((i + 1) * int(value) for i, value in enumerate(values)) % 1000


def permutation(length, *salt):
    return _native.permute(np.arange(length), length, hash_ints(*salt)).tolist()


def source(rng):
    n = rng.choice([0, 1, 7, 30, 30, 100, 300])
    text, dataset = rng.choice(
        [
            (f"range({n})", hr.range(n)),
            (f"source({n})", hr.source(list(range(n)))),
            (f"rows({n})", hr.source([{"i": i} for i in range(n)]).map(lambda row: row.pop("i"))),
            (f"arrays({n})", hr.arrays(np.arange(n)).map(int)),
            (f"generate({n})", hr.generate(lambda: (i for i in range(n)))),
        ]
    )
    return Modelled(dataset, lambda epoch: [(i, i) for i in range(n)], text)


def mapped(p, rng):
    options = rng.choice([{}, {}, {"batched": True}, {"concurrency": 2}, {"concurrency": 6}])
    dataset = p.dataset.map(lambda x: (x * 3 + 1) % 1000, **options)
    dataset = dataset.map(int) if "batched" in options else dataset
    return p.then(
        f"map({options})", dataset, lambda e: [(k, (v * 3 + 1) % 1000) for k, v in p.model(e)]
    )


def random_mapped(p, rng):
    def model(epoch):
        salt = hash_ints(5, epoch, p.random_stages)
        return [(k, v + draw(_native.mix(salt, k))) for k, v in p.model(epoch)]

    def draw(key):
        bits = np.random.PCG64()
        state = {
            "state": key << 64 | _native.mix(key, 0),
            "inc": 0x5851F42D4C957F2D14057B7EF767814F,
        }
        bits.state = {**bits.state, "state": state}
        return int(np.random.Generator(bits).integers(100))

    dataset = p.dataset.random_map(lambda x, rng: x + int(rng.integers(100)), seed=5)
    return p.random("random_map()", dataset, model)


class Renderer:
    """It returns one buffer again and again, on each thread."""

    def __init__(self):
        self.rows = {}

    def __call__(self, v):
        row = self.rows.setdefault(threading.get_ident(), {"x": np.zeros(1, int)})
        row["x"][0] = 3 * (v % 50)
        return row


def with_habits(p, rng):
    """Functions that are impure in ordinary ways, and whose results are those of a pure one."""
    table, failed = [{"x": [3 * v]} for v in range(50)], set()

    def bump(row):
        row["x"][0] += 1
        return row

    def bump_or_fail(row):
        if int(bump(row)["x"][0]) == 4 and not failed:
            failed.add(True)
            raise OSError
        return row

    make = rng.choice([lambda v: table[v % 50], Renderer()])
    options = rng.choice([{}, {"concurrency": 3}])
    rows = p.dataset.map(make, **options)
    rows = rows.map(bump) if rng.random() < 0.7 else rows.map(bump_or_fail, retries=1)
    return p.then(
        f"with_habits({type(make).__name__}, {options})",
        rows.map(lambda row: int(row.pop("x")[0])),
        lambda e: [(k, 3 * (v % 50) + 1) for k, v in p.model(e)],
    )


def filtered(p, rng):
    m, batched = rng.choice([2, 5, 40]), rng.random() < 0.5
    dataset = p.dataset.filter(lambda x: x % m < m / 2, batched=batched)
    return p.then(
        f"filter({m}, {batched})", dataset, lambda e: [kv for kv in p.model(e) if kv[1] % m < m / 2]
    )


def interleaved(p, rng):
    cycle, run = rng.choice([1, 1, 2, 5]), rng.choice([1, 3])
    wrap = rng.choice([list, iter, hr.source])

    def model(epoch):
        waiting = [[(extend(k, i), v + i) for i in range(v % 4)] for k, v in p.model(epoch)]
        slots, out = [None] * cycle, []
        while waiting or any(slot is not None for slot in slots):
            for i in range(cycle):
                if slots[i] is None and waiting:
                    slots[i] = waiting.pop(0)
                if slots[i] is not None:
                    out += slots[i][:run]
                    slots[i] = slots[i][run:] if len(slots[i]) >= run else None
        return out

    dataset = p.dataset.interleave(lambda x: wrap(range(x, x + x % 4)), cycle, run)
    return p.then(f"interleave({wrap.__name__}, {cycle}, {run})", dataset, model, has_pieces=True)


def shuffled(p, rng):
    def model(epoch):
        items = p.model(epoch)
        return [items[i] for i in permutation(len(items), 2, epoch, p.random_stages + 1, 1)]

    return p.random("shuffle()", p.dataset.shuffle(2), model) if p.indexed else p


def buffer_shuffled(p, rng):
    size = rng.choice([1, 4, 50])

    def model(epoch):
        key, held, out = hash_ints(2, epoch, p.random_stages + 1, 2), [], []
        waiting = p.model(epoch)[::-1]
        while waiting or held:
            while waiting and len(held) < size:
                held.append(waiting.pop())
            i = _native.mix(key, len(out)) % len(held)
            held[i], held[-1] = held[-1], held[i]
            out.append(held.pop())
        return out

    return (
        p
        if p.has_pieces
        else p.random(f"shuffle({size})", p.dataset.shuffle(2, buffer=size), model)
    )


def repeated(p, rng):
    n = rng.choice([0, 1, 2, 2, 3])

    def model(epoch):
        turns = [p.model(epoch * n + turn) for turn in range(n)]
        part = [hash_ints(turn, p.repeats + 1) for turn in range(n)]
        return [
            (extend(k, part[j]) if j else k, v) for j, turn in enumerate(turns) for k, v in turn
        ]

    return p.then(f"repeat({n})", p.dataset.repeat(n), model, repeats=p.repeats + 1)


def pinned(p, rng):
    return p.then(
        "epoch(3)",
        p.dataset.epoch(3),
        lambda e: p.model(3),
        pinned=True,
        has_pieces=False,
        reshuffled=False,
    )


def cut(p, rng):
    a, b = rng.choice([0, 0, 1, 9]), rng.choice([5, 40, 1000])
    p = pinned(p, rng) if a and p.reshuffled else p
    dataset = p.dataset.skip(a).take(b)
    return p.then(
        f"skip({a}).take({b})", dataset, lambda e: p.model(e)[a : a + b], has_pieces=False
    )


def sliced(p, rng):
    which = slice(rng.choice([None, 2, -20]), rng.choice([None, -1]), rng.choice([None, 3, -1]))
    p = pinned(p, rng) if p.indexed and p.reshuffled and (which.start or which.step == -1) else p
    return p.then(f"[{which}]", p.dataset[which], lambda e: p.model(e)[which]) if p.indexed else p


def enumerated(p, rng):
    def model(epoch):
        return [(k, i + v) for i, (k, v) in enumerate(p.model(epoch))]

    return p.then("enumerate()", p.dataset.enumerate().map(sum), model, has_pieces=False)


def windows_of(items, size, shift, stride, drop):
    every = (items[i : i + (size - 1) * stride + 1 : stride] for i in range(0, len(items), shift))
    return [window for window in every if len(window) == size or not drop]


def grouped(p, rng):
    size, drop = rng.choice([1, 2, 5, 16]), rng.random() < 0.5
    if rng.random() < 0.5:
        name, shift, stride, dataset = "batch", size, 1, p.dataset.batch(size, drop_remainder=drop)
    else:
        name, shift, stride = "window", rng.choice([1, 2, 7]), rng.choice([1, 1, 3])
        dataset = p.dataset.window(size, shift, stride, drop)
    flat = shift >= size and rng.random() < 0.4

    def model(epoch):
        groups = windows_of(p.model(epoch), size, shift, stride, drop)
        if flat:
            return [(extend(g[0][0], i), v) for g in groups for i, (_, v) in enumerate(g)]
        return [(group[0][0], checksum(v for _, v in group)) for group in groups]

    dataset = dataset.unbatch().map(int) if flat else dataset.map(checksum)
    return p.then(
        f"{name}({size}, {shift}, {stride}, {drop}, {flat})", dataset, model, has_pieces=False
    )


def transformed(p, rng):
    def sums(values):
        return (total % 1000 for total in itertools.accumulate(values))

    def model(epoch):
        return list(enumerate(sums(v for _, v in p.model(epoch))))

    return p.then("transform()", p.dataset.transform(sums), model, has_pieces=False)


def failing(p, rng):
    dataset = p.dataset.map(lambda x: x + 0 // (x % 9)).skip_errors(10**6, ZeroDivisionError)
    return p.then("skip_errors()", dataset, lambda e: [kv for kv in p.model(e) if kv[1] % 9])


def cached(p, rng):
    p = p if p.pinned else pinned(p, rng)
    return p.then("cache()", p.dataset.cache(), lambda e: p.model(0), has_pieces=False)


def combined(p, rng):
    other = random_pipeline(rng, 2)

    def concat(epoch):
        return [
            (extend(k, n), v) for n, each in enumerate((p, other)) for k, v in each.model(epoch)
        ]

    def zipped(epoch):
        return [
            (k, a + b) for (k, a), (_, b) in zip(p.model(epoch), other.model(epoch), strict=False)
        ]

    both = [p.dataset, other.dataset]
    dataset, model = rng.choice(
        [(hr.concat(both), concat), (hr.zip(both, strict=False).map(sum), zipped)]
    )
    return p.then(
        f"{model.__name__}({other.text})",
        dataset,
        model,
        random_stages=p.random_stages + other.random_stages,
        repeats=p.repeats + other.repeats,
        pinned=p.pinned and other.pinned,
        has_pieces=p.has_pieces or other.has_pieces,
        reshuffled=p.reshuffled or other.reshuffled,
    )


def mixed(p, rng):
    other, weights = random_pipeline(rng, 2), rng.choice([[1, 1], [0.2, 0.7]])
    named, count = rng.random() < 0.5, rng.choice([9, 40])
    routes = Order(weights, 3).route(np.arange(count))[0].tolist()

    def elements(number, each, epoch):
        part = hash_ints(ord("ab"[number])) if named else number
        for turn in itertools.count():
            # One more element keeps the input from being empty.
            items = [(extend(k, 0), v) for k, v in each.model(epoch * ENDLESS + turn)]
            for k, v in [*items, (extend(0, 1), 7)]:
                yield extend(extend(k, hash_ints(turn, each.repeats + 1)) if turn else k, part), v

    def model(epoch):
        inputs = [elements(number, each, epoch) for number, each in enumerate((p, other))]
        return [next(inputs[number]) for number in routes]

    both = [hr.concat([each.dataset, hr.source([7])]) for each in (p, other)]
    dataset = hr.mix(dict(zip("ab", both, strict=True)) if named else both, weights, seed=3)
    return p.then(
        f"mix({other.text}, {weights}, {named}).take({count})",
        dataset.take(count),
        model,
        random_stages=0,
        repeats=0,
        reshuffled=False,
        pinned=p.pinned and other.pinned,
        has_pieces=False,
    )


def bucketed(p, rng):
    sizes = rng.choices([1, 2, 5, 30], k=3)

    def model(epoch):
        held, groups = [[], [], []], []
        for k, v in p.model(epoch):
            number = (v % 7 >= 1) + (v % 7 >= 4)
            held[number].append((k, v))
            if len(held[number]) == sizes[number]:
                groups.append(held[number])
                held[number] = []
        return [(g[0][0], checksum(v for _, v in g)) for g in [*groups, *held] if g]

    dataset = p.dataset.bucket(lambda x: x % 7, [1, 4], sizes).map(checksum)
    return p.then(f"bucket({sizes})", dataset, model, has_pieces=False)


def whole_rows(waiting, length):
    while waiting:
        fitting = sum(t <= length for t in itertools.accumulate(len(s) for _, s in waiting))
        used = sum(len(s) for _, s in waiting[:fitting])
        settled = fitting if used == length or fitting == len(waiting) else max(1, fitting - 6)
        choices = {sum(len(s) for _, s in waiting[:settled]): list(range(settled))}
        for i, (_, sequence) in list(enumerate(waiting))[settled : settled + 64]:
            for total, chosen in list(choices.items()):
                choices.setdefault(total + len(sequence), [*chosen, i])
        chosen = choices[max(total for total in choices if total <= length)]
        yield waiting[0][0], [x for i in chosen for x in waiting[i][1]]
        waiting = [each for i, each in enumerate(waiting) if i not in chosen]


def split_rows(waiting, length):
    items = [
        (hash_ints(k, i) | 2**63 if i else k, x) for k, each in waiting for i, x in enumerate(each)
    ]
    for start in range(0, len(items), length):
        yield items[start][0], [x for _, x in items[start : start + length]]


def packed(p, rng):
    length, split = rng.choice([(8, False), (21, False), (3, True), (10, True)])

    def model(epoch):
        waiting = [(k, list(range(v, v + v % 9))) for k, v in p.model(epoch) if v % 9]
        rows = (split_rows if split else whole_rows)(waiting, length)
        return [(k, checksum(row)) for k, row in rows]

    dataset = p.dataset.map(lambda v: {"x": np.arange(v, v + v % 9)}).pack(length, split=split)
    dataset = dataset.map(lambda row: checksum(row["x"]))
    return p.then(f"pack({length}, {split})", dataset, model, has_pieces=False)


STAGES = [
    *(mapped, random_mapped, random_mapped, filtered, interleaved, shuffled, shuffled),
    *(buffer_shuffled, repeated, pinned, cut, sliced, enumerated, grouped, grouped),
    *(with_habits, with_habits),
    *(transformed, failing, cached, combined, mixed, bucketed, packed),
]


def random_pipeline(rng, most_stages=7):
    pipeline = source(rng)
    for _ in range(rng.randint(0, most_stages)):
        pipeline = rng.choice(STAGES)(pipeline, rng)
    return pipeline
