"""At the start of each epoch, workers see the program as the trainer has it then."""

import collections
import copy
import json
import os
import pickle
import random

import numpy as np
import programs
import psutil
import pytest
from support import MB, Folder, Log, load, run_script

import headrace as hr

pytestmark = pytest.mark.cold_start


@pytest.mark.parametrize("name", programs.PROGRAMS)
def test_a_loader_gives_what_the_plain_loop_gives(name, tmp_path):
    run_script(tmp_path, programs.write(programs.PROGRAMS[name], tmp_path))


@pytest.mark.framework
def test_torchs_default_dtype_and_generators(tmp_path):
    code = """
        import torch
        torch.set_default_dtype(torch.float64)
        generator, weights = torch.Generator().manual_seed(0), torch.nn.Linear(200, 200)
        def make(_):
            time.sleep(0.005)
            draw = torch.rand((), generator=generator)
            return draw.item(), str(draw.dtype), weights.weight[3, 3].item()
        with hr.range(30).map(make).prefetch(workers=2, memory="9MB") as loader:
            first = list(loader)
            weights.weight.data[3, 3] = 5
            second = list(loader)
        weights.float()
        data = hr.range(2).map(lambda _: weights(torch.ones(200).float()))
        with data.map(lambda y: (y.requires_grad, y.dtype)).prefetch(workers=1) as loader:
            with torch.no_grad(), torch.autocast("cpu"):
                assert set(loader) == {(False, torch.bfloat16)}
            assert set(loader) == {(True, torch.float32)}
        draws, dtypes, _ = zip(*first, *second)
        print(len(set(draws)), set(dtypes), {row[2] for row in second})
    """
    assert run_script(tmp_path, code) == "60 {'torch.float64'} {5.0}\n"


UNNAMED = """
import collections, functools, threading, types
import numpy as np

class Holder:
    depth = 0
    def __init__(self):
        self.inner = types.SimpleNamespace(rows=[{"a": 0}])

def closed(cell):
    def read(): return cell
    def write(value):
        nonlocal cell
        cell = value
    return read, write

holder, names, first, second, array = Holder(), {"a": 1}, [0], [], np.zeros(3)
locked, long = {"lock": threading.Lock(), "rate": 0}, [[0] for _ in range(2000)]
ordered, bound = collections.OrderedDict(a=0, b=0), functools.partial(dict)
(read, write), hook = closed(0), int

def describe():
    parts = Holder.depth, holder.inner, names, first, second, array, locked["rate"], long[7]
    return repr((parts, ordered, bound(), read(), hook(), "new" in globals()))
"""
EDITS = [
    "m.Holder.depth = 1",
    "m.holder.inner.rows[0]['a'] = 1",
    "m.names['b'] = m.names.pop('a')",
    "m.second.append(m.first.pop())",
    "m.array[1] = 1",
    "m.locked['rate'] = 1",
    "m.long[7][0] = 1",
    "m.ordered.move_to_end('a')",
    "m.bound.keywords['a'] = 1",
    "m.write(1)",
    "m.new = 1",
    "m.hook = lambda: level",
    "level = 1",
    "m.hook = lambda: table; table = [1]",
    "table[0] = 2",
]


def test_each_single_change_to_a_variable_that_no_code_names_is_seen(tmp_path):
    (tmp_path / "unnamed.py").write_text(UNNAMED)
    code = f"""
        import importlib, unnamed as m
        level, name = 5, "unnamed"
        data = hr.range(1).map(lambda _: importlib.import_module(name).describe())
        with data.prefetch(workers=1) as loader:
            for edit in {EDITS}:
                before = [list(loader) for _ in range(2)][1]
                exec(edit)
                assert before != list(loader) == list(data), edit
    """
    run_script(tmp_path, code)


class Counting:
    def __init__(self):
        self.calls = 0

    def __call__(self, element):
        self.calls += 1
        return element, self.calls


class Reshuffled:
    epoch = 0

    def __iter__(self):
        return iter([self.epoch])


def test_what_has_not_changed_keeps_its_state_in_the_worker():
    data, seen, scale = Reshuffled(), [], [1]
    dataset = hr.source(data).map(Counting()).map(lambda x: seen.append(1) or (x, len(seen)))
    with dataset.map(lambda x: (x, scale[0])).prefetch(workers=1) as loader:
        for epoch in range(1, 4):
            data.epoch = scale[0] = epoch
            assert list(loader) == [(((epoch, epoch), epoch), epoch)]


def test_stages_that_share_an_object_go_on_sharing_it():
    simulator, level = {"steps": 0}, [0]

    def step(_):
        simulator["steps"] += 1

    dataset = hr.range(2).map(step).map(lambda _: (level[0], simulator["steps"]))
    with dataset.prefetch(workers=1) as loader:
        assert list(loader) == [(0, 1), (0, 2)]
        level[0] = 1
        assert list(loader) == [(1, 3), (1, 4)]


def test_a_generator_keeps_its_objects_state_over_epochs():
    class Passes:
        done = 0

        def __iter__(self):
            self.done += 1
            yield from [self.done] * 20

    with hr.source(Passes()).map(int).prefetch(workers=3) as loader:
        assert [set(loader) for _ in range(5)] == [{n} for n in range(1, 6)]


def test_a_count_goes_on_when_its_object_changes_unless_the_trainer_can_reset_it():
    class Passes:
        def __init__(self):
            self.done = self.since_reset = self.noise = 0

        def set_noise(self, noise):
            self.noise, self.since_reset = noise, 0

        def __iter__(self):
            self.done += 1
            self.since_reset += 1
            yield self.done, self.since_reset, self.noise

    data = Passes()
    with hr.source(data).prefetch(workers=1) as loader:
        for epoch in range(1, 4):
            data.set_noise(epoch)
            assert list(loader) == [(epoch, 1, epoch)]
        data.done = 10
        assert list(loader) == [(11, 1, 3)]


def shared_files():
    """The bytes of each memory file that this process has open, by inode."""
    found = {}
    for entry in os.scandir("/proc/self/fd"):
        if os.path.exists(entry.path) and "memfd:" in os.readlink(entry.path):  # noqa: PTH110, PTH115
            status = os.stat(entry.path)  # noqa: PTH116
            found[status.st_ino] = status.st_blocks * 512
    return found


def test_only_what_has_changed_is_sent_again_and_old_copies_are_freed():
    still, weights = np.ones(20 * MB, np.uint8), np.zeros(MB, np.uint8)
    before = shared_files()
    with hr.range(1).map(lambda _: int(still[0] + weights[0])).prefetch(workers=1) as loader:
        list(loader)
        [large] = [inode for inode, size in shared_files().items() if 20 * MB < size < 23 * MB]
        for epoch in range(30):
            weights[0] = epoch
            assert list(loader) == [1 + epoch]
        files = {inode: size for inode, size in shared_files().items() if inode not in before}
    assert large in files
    assert sum(files.values()) < 26 * MB


def test_equal_arrays_stay_apart():
    first, second = np.zeros(20_000), np.zeros(20_000)

    def scribble(_):
        first[0] = 1
        return second[0]

    assert load(hr.range(1).map(scribble), workers=1) == [0]


def test_a_change_after_fill_is_seen_and_an_import_is_no_change(tmp_path, monkeypatch):
    log, scale = Log(tmp_path / "log"), [1]
    dataset = hr.range(3).map(lambda i: log.add(i) or i * scale[0])
    with dataset.prefetch(workers=1, memory="1MB") as loader:
        loader.fill()
        (tmp_path / "unrelated.py").write_text("steps = 5")
        monkeypatch.syspath_prepend(tmp_path)
        __import__("unrelated")
        assert (list(loader), len(log.lines())) == ([0, 1, 2], 3)
        loader.fill()
        scale[0] = 2
        assert list(loader) == [0, 2, 4]


def test_a_list_that_grows_within_an_epoch_counts_from_the_next(executor):
    replay = list(range(300))
    with hr.source(replay).shuffle().prefetch(4, **executor) as loader:
        seen = [replay.append(300 + i) or element for i, element in enumerate(loader)]
        assert (sorted(seen), len(loader)) == (list(range(300)), 600)
        assert sorted(loader) == replay


def test_stages_that_count_their_input_count_again_when_it_changes(executor):
    def episode(i):
        return hr.Episode({"x": [i] * (1 + i % 3)})

    replay = [episode(0), episode(1)]
    source = hr.source(replay)
    parts = [hr.steps(replay), hr.steps(source.map(lambda e: e[:1]))]
    parts.append(source.filter(lambda e: len(e) > 1, indexed=True).map(lambda e: e[0]))
    dataset = hr.concat(parts).map(lambda step: int(step["x"]))
    with dataset.prefetch(**executor) as loader:
        assert list(loader) == [0, 1, 1, 0, 1, 1]
        replay.append(episode(2))
        assert (len(loader), list(loader)) == (11, [0, 1, 1, 2, 2, 2, 0, 1, 2, 1, 2])
        replay[:] = [*replay[1:], episode(3)]
        assert list(loader) == [1, 1, 2, 2, 2, 3, 1, 2, 3, 1, 2]
    del replay[:2]
    assert list(dataset) == [3, 3]


def test_new_workers_get_the_program_of_the_current_epoch():
    scale = [1]
    with hr.range(50).map(lambda i: i * scale[0]).prefetch(2, workers=2) as loader:
        list(loader)
        scale[0] = 2
        elements = iter(loader)
        first = next(elements)
        scale[0] = 3
        psutil.Process(loader.stats().worker_pids[0]).kill()
        with pytest.warns(RuntimeWarning, match="new workers"):
            assert [first, *elements] == list(range(0, 100, 2))


def test_a_module_that_reads_a_loader_at_import(tmp_path):
    (tmp_path / "mydata.py").write_text(
        "import headrace as hr\ndef square(i):\n    return i * i\n"
        "total = sum(hr.range(4).map(square).prefetch(workers=1))\n"
    )
    code = "import mydata\nprint(list(hr.range(1).map(lambda _: mydata.total).prefetch()))"
    assert run_script(tmp_path, code) == "[14]\n"


LONG_LISTS = {
    "a source of paths": lambda n: hr.source([f"/data/images/{i:030}.jpg" for i in range(n)]),
    "a dataset's rows": lambda n: hr.source(Folder([{"id": i, "box": [i]} for i in range(n // 2)])),
    "episodes": lambda n: hr.source(
        [hr.Episode({"x": np.ones((99, 30))}) for _ in range(n // 200)]
    ),
}


@pytest.mark.parametrize("kind", LONG_LISTS)
def test_a_long_list_is_held_once(kind):
    def private_bytes(count):
        with LONG_LISTS[kind](count).map(len).batch(256).prefetch(2, workers=2) as loader:
            collections.deque(loader, 0)
            maps = (psutil.Process(pid).memory_maps() for pid in loader.stats().worker_pids)
            return max(sum(each.anonymous for each in one) for one in maps)

    assert private_bytes(300_000) - private_bytes(400) < 12 * MB


USES_OF_A_LIST = [
    lambda rows: (isinstance(rows, list), len(rows), rows[-1], rows[np.int64(2)], rows[3:9:2]),
    lambda rows: (next(iter(rows)), next(reversed(rows)), random.Random(0).choice(rows)),
    lambda rows: (rows[5] in rows, rows.index(rows[7]), len([0] + rows), len(rows + rows)),  # noqa: RUF005
    lambda rows: (
        copy.copy(rows)[1],
        pickle.loads(pickle.dumps(rows))[2],
        len(json.dumps(rows[:])),
    ),
    lambda rows: (random.Random(0).shuffle(rows), rows.append(rows[0]), rows[:3], len(rows)),
]


@pytest.mark.parametrize("make", [int, str, lambda i: {"id": i}], ids=["numbers", "text", "dicts"])
def test_a_long_list_still_acts_as_a_list(make):
    folder = Folder(list(map(make, range(50_000))))
    dataset = hr.source(USES_OF_A_LIST).map(lambda use: use(folder.samples))
    assert load(dataset, workers=1) == list(dataset)


def test_edits_to_the_elements_of_a_long_list_are_kept():
    folder = Folder([{"visits": 0} for _ in range(50_000)])

    def visit(i):
        folder.samples[i]["visits"] += 1
        return folder.samples[i]["visits"]

    assert load(hr.range(600).repeat(2).map(visit), workers=1) == [1] * 600 + [2] * 600


def test_elements_that_share_something_large_do_not_each_get_a_copy():
    class Row:
        __slots__ = ("table",)

        def __call__(self):
            return len(self.table)

    rows, table = [Row() for _ in range(5000)], list(map(str, range(20_000)))
    for row in rows:
        row.table = table
    before = sum(shared_files().values())
    with hr.source(rows).map(lambda row: row()).prefetch(workers=1, memory="1MB") as loader:
        assert set(loader) == {20_000}
        assert sum(shared_files().values()) - before < 10 * MB


def test_a_generator_function_draws_as_in_the_plain_loop(tmp_path):
    (tmp_path / "streams.py").write_text(
        "import numpy as np\nnp.random.seed(0)\na, b = map(np.random.default_rng, (1, 2))\n"
        "def first():\n    yield from ((a.random(), np.random.rand()) for _ in range(5))\n"
        "def second():\n    yield from (b.random() for _ in range(5))\n"
    )
    code = """
        import streams
        data = hr.zip([hr.generate(streams.first), hr.generate(streams.second)]).map(repr)
        with data.prefetch(workers=2) as loader:
            print(list(loader) + list(loader) == list(data) + list(data))
    """
    assert run_script(tmp_path, code) == "True\n"


def test_a_generator_that_the_trainer_draws_from_too_repeats_nothing():
    rng, drawn = np.random.default_rng(0), []
    with hr.generate(lambda: iter(rng.random(10))).prefetch(workers=1) as loader:
        for _ in range(3):
            drawn += loader
            rng.random()
    assert len(set(drawn)) == 30


def test_a_generator_that_the_trainer_seeds_for_each_epoch_is_taken_at_its_word():
    rng = random.Random()
    dataset = hr.generate(lambda: iter(rng.sample(range(50), 50)))
    with dataset.prefetch(workers=1) as loader:
        for epoch in range(3):
            rng.seed(epoch)
            assert list(loader) == random.Random(epoch).sample(range(50), 50)


def test_each_element_with_a_generator_of_its_own_draws_anew_in_each_epoch():
    rngs = list(map(np.random.default_rng, range(4)))
    first = [np.random.default_rng(seed).random() for seed in range(4)]
    with hr.source(rngs).interleave(lambda rng: [rng.random()]).prefetch(workers=2) as loader:
        epochs = [list(loader) for _ in range(6)]
    assert epochs[0] == first
    assert len({draw for epoch in epochs for draw in epoch}) == 24


@pytest.mark.parametrize("options", [{}, {"memory": "1GB"}])
def test_functions_that_read_a_shared_get_fresh_values(mode, options):
    version = hr.Shared(0)
    dataset = hr.range(2).interleave(lambda _: iter(version.get, None)).batch(2)
    with dataset.prefetch(workers=2, mode=mode, **options) as loader:
        for update, batch in zip(range(10), loader, strict=False):
            assert update - batch.min() <= 3
            version.set(update + 1)
            loader.fill()
        assert "read a Shared" in loader.stats().buffer_state
    with hr.range(500).prefetch(mode=mode, memory="1GB") as loader:
        loader.fill()
        assert loader.stats().buffered_elements == 500


def test_a_setting_waits_for_a_module_that_another_thread_is_importing(tmp_path):
    (tmp_path / "decimal.py").write_text(
        "import os, time\n"
        "time.sleep(float(os.environ.get('IMPORT_SECONDS', 0)))\n"
        "from _decimal import *\n"
    )
    (tmp_path / "background.py").write_text(
        "import importlib, sys, threading, time\n"
        "threading.Thread(target=importlib.import_module, args=['decimal']).start()\n"
        "while 'decimal' not in sys.modules:\n"
        "    time.sleep(0.001)\n"
        "import colorsys\n"
        "def quarter(_):\n"
        "    import decimal\n"
        "    return decimal.Decimal(1) / 4\n"
    )
    code = """
        import os, decimal, background
        os.environ["IMPORT_SECONDS"] = "0.5"
        with hr.range(2).map(background.quarter).prefetch(workers=1, memory="9MB") as loader:
            assert list(loader) == [decimal.Decimal("0.25")] * 2
    """
    run_script(tmp_path, code)
