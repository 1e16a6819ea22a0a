"""`hr.ext`. Its cases in `extensions.py` go through the conformance tests too."""

import collections
import dataclasses
import datetime
import gzip
import io
import itertools
import os
import signal
import time
import zipfile
from functools import partial
from xml.etree import ElementTree

import extensions
import numpy as np
import pytest
from extensions import Held, indexed, note_at, note_files, notes_in, offsets_in, scanned, streamed
from resuming import check_every_step, saved, states_and_elements
from support import Log, full_text, load

import headrace as hr
from headrace.graph.state import own_state

READERS = [streamed, indexed]


def notes(*counts):
    return [f"{number}.{i}" for number, count in enumerate(counts) for i in range(count)]


@pytest.mark.parametrize("reader", READERS)
def test_a_reader_gives_its_files_rows_and_shuffles_them(reader, tmp_path):
    rows, expected = reader(tmp_path, counts=(2500, 0, 3)), notes(2500, 0, 3)
    assert list(rows) == expected
    shuffled = list(rows.shuffle(buffer=10))
    assert shuffled != expected and sorted(shuffled) == sorted(expected)
    ranks = [list(rows.shard(rank, 2, by="files")) for rank in range(2)]
    assert ranks == [expected, []]


def test_an_index_is_made_once_and_a_resume_reads_nothing_again(tmp_path):
    log = Log(tmp_path / "log")
    rows = hr.ext.index_files(
        note_files(tmp_path),
        lambda file: log.add("index") or offsets_in(file),
        lambda file, offset: log.add("read") or note_at(file, offset),
    )
    assert len(rows) == 29 and log.lines() == ["index"] * 4
    with rows.shuffle().prefetch(workers=0) as loader:
        loader.load_state_dict(states_and_elements(loader)[0][25])
        before = len(log.lines())
        assert len(list(loader)) == len(log.lines()) - before == 4


def test_a_row_that_fails_is_named_with_its_file(tmp_path):
    for reader, where, kept in (streamed, "after 4 rows", 12), (indexed, "at 20", 26):
        with pytest.raises(UnicodeDecodeError) as caught:
            load(reader(tmp_path, damaged=True), workers=1)
        assert f"0.notes, {where}." in full_text(caught.value)
        assert len(list(reader(tmp_path).skip_errors(3))) == kept


@pytest.mark.parametrize("reader", READERS)
def test_a_file_that_is_replaced_is_refused(reader, tmp_path):
    rows = reader(tmp_path)
    assert len(list(rows)) == 29
    extensions.write_notes(tmp_path / "0.notes", [b"other"])
    with pytest.raises(hr.DataError, match="has changed"):
        list(rows)


def test_wrappers_may_close_the_file_and_urls_are_read(tmp_path):
    pytest.importorskip("fsspec")
    (tmp_path / "a.gz").write_bytes(gzip.compress(b"mill\nrace\n"))
    (tmp_path / "a.txt").write_text("mill\nrace\n")

    def line_at(file, offset):
        file.seek(offset)
        with io.TextIOWrapper(file) as text:
            return text.readline(), os.path.basename(file.name)  # noqa: PTH119

    url = f"local://{tmp_path}/a.gz"
    lines = hr.ext.stream_files(url, partial(gzip.open, mode="rt"))
    assert list(lines) == ["mill\n", "race\n"]
    rows = hr.ext.index_files(tmp_path / "a.txt", lambda _: [5, 0], line_at)
    assert list(rows) == [("race\n", "a.txt"), ("mill\n", "a.txt")]


@pytest.mark.parametrize("given", [3, [0.5], [(0, 2)], None])
def test_an_index_must_give_whole_numbers(given, tmp_path):
    with pytest.raises(TypeError, match="a whole number for each row") as caught:
        len(hr.ext.index_files(note_files(tmp_path), lambda _: given, note_at))
    assert "0.notes" in full_text(caught.value)


def test_a_cache_follows_the_function_and_the_files(tmp_path):
    def cached(read):
        return list(hr.ext.stream_files(note_files(tmp_path), read).cache(tmp_path / "cache"))

    assert cached(notes_in)[0] == "0.0"
    assert cached(lambda file: map(float, notes_in(file)))[0] == 0
    extensions.write_notes(tmp_path / "0.notes", [b"7"])
    assert cached(lambda file: map(float, notes_in(file)))[0] == 7


def by_hand(numbers):
    state = Held()
    steps = [each for number in numbers for each in extensions.several(state, number)]
    return [*steps, *extensions.the_rest(state)]


def test_a_scan_is_the_plain_loop_in_each_epoch():
    rows = scanned(hr.range(40))
    assert list(rows) == list(rows) == by_hand(range(40))
    failing = scanned(hr.range(9).map(lambda i: i // bool(i % 4)))
    assert list(failing.skip_errors(3)) == by_hand(i for i in range(9) if i % 4)


def test_a_resume_of_a_scan_reads_one_input_again_at_most(tmp_path):
    log = Log(tmp_path / "log")

    def thrice(_, number):
        yield from [number] * 3

    rows = hr.ext.scan(hr.range(50).map(lambda i: log.add(i) or i), thrice, Held())
    with pytest.MonkeyPatch.context() as patch, rows.prefetch(workers=0) as loader:
        patch.setattr(own_state, "CHEAP_SECONDS", 9)
        loader.load_state_dict(states_and_elements(loader)[0][145])
        before = len(log.lines())
        assert list(loader) == [48, 48, 49, 49, 49] and log.lines()[before:] == ["48", "49"]


def test_a_scan_whose_state_is_dear_to_take_resumes_exactly(monkeypatch):
    monkeypatch.setattr(own_state, "CHEAP_SECONDS", 0)
    monkeypatch.setattr(own_state, "WARM_UP_SECONDS", 0)
    with scanned(hr.range(60)).prefetch(workers=0) as loader:
        states, elements = states_and_elements(loader)
        check_every_step(loader, states, elements)


def test_an_output_that_is_the_states_own_list_is_taken_as_it_was():
    @dataclasses.dataclass(slots=True)
    class Run:
        numbers: list

    def growing(state, number):
        state.numbers.append(number)
        yield state.numbers

    assert list(hr.ext.scan(hr.range(3), growing, Run([]))) == [[0], [0, 1], [0, 1, 2]]


def test_a_state_with_other_fields_is_refused():
    with scanned(hr.range(9)).prefetch(workers=0) as loader:
        state = saved(loader)
    other = hr.ext.scan(hr.range(9), extensions.several, dataclasses.make_dataclass("S", [])())
    with pytest.raises(hr.StateError, match="counts"):
        other.prefetch().load_state_dict(state)


@pytest.mark.parametrize(
    ("step", "state", "message"),
    [
        (extensions.several, Held, "got the class Held"),
        (extensions.several, {}, "got dict"),
        (extensions.several, Held(seen=object()), "The Held of scan cannot be saved"),
        (lambda state, number: [number], Held(), "yield in place of return"),
    ],
)
def test_a_slip_in_a_scan(step, state, message):
    with pytest.raises(TypeError, match=message):
        list(hr.ext.scan(hr.range(3), step, state))


def test_check_passes_what_is_sound(tmp_path):
    class Plain:
        def __init__(self, text):
            self.parts = [np.array([float("nan"), len(text)]), np.array([text], object)]

    hr.ext.check(indexed(tmp_path).shuffle().map(lambda text: (Plain(text), float("nan"))))
    hr.ext.check(hr.range(2).map(lambda i: ElementTree.Element("a", id=str(i))))
    hr.ext.check(scanned(hr.range(9).repeat()), limit=30)


def test_check_finds_what_a_step_keeps_outside_its_state():
    def forgetful(_, number, totals=[0]):  # noqa: B006
        totals[0] = totals[0] + number if number else 0
        yield totals[0]

    with pytest.raises(AssertionError, match=r"A restore after \d+ elements.*in its state"):
        hr.ext.check(hr.ext.scan(hr.range(30), forgetful, Held()))


def test_check_finds_a_read_that_depends_on_the_one_before(tmp_path):
    last = [0]

    def read(_, offset):
        step, last[0] = offset - last[0] if offset else 0, offset
        return step

    rows = hr.ext.index_files(note_files(tmp_path, counts=[9]), offsets_in, read)
    with pytest.raises(AssertionError, match="Indexing from the end differs at element 1"):
        hr.ext.check(rows)


def test_check_names_the_field_that_differs():
    rows = hr.range(3).map(lambda i: {"id": i, "meta": {"time": time.time_ns()}})
    with pytest.raises(AssertionError, match=r"second plain loop.*element 0.*meta/time"):
        hr.ext.check(rows)
    calls = itertools.count()
    with pytest.raises(AssertionError, match="ended after 0 of 3"):
        hr.ext.check(hr.range(3).filter(lambda _: next(calls) < 3))


@dataclasses.dataclass
class Anything:
    value: object = None
    other: object = None


def test_a_restored_state_has_its_types_and_shares_what_it_shared():
    def step(state, number):
        state.value[number % 2]["words"].update({"the": 1})
        if number % 4 == 0:
            state.other = [[*(state.other or [[]])[0], session := []], session]
        state.other[1].append(np.full(2, number))
        yield state.value[0]["words"]["the"], state.other[0]

    counters = collections.defaultdict(lambda: collections.defaultdict(collections.Counter))
    hr.ext.check(hr.ext.scan(hr.range(12), step, Anything(counters)))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: np.ma.masked_all(2), "field 'value', it holds a MaskedArray"),
        (lambda: [array := np.zeros(4), array[:2]], "share memory"),
        (lambda: [collections.defaultdict(lambda: 1)], "a factory of your own"),
        (lambda: datetime.date(2000, 1, 1), "type date"),
    ],
)
def test_a_state_that_could_not_be_restored_is_refused(make, message):
    def step(state, number):
        state.value = make()
        yield number

    with hr.ext.scan(hr.range(3), step, Anything()).prefetch(workers=0) as loader:
        assert list(itertools.islice(loader, 2)) == [0, 1]
        with pytest.raises(hr.StateError, match=message):
            loader.state_dict()


@pytest.mark.filterwarnings("ignore:.*new workers")
def test_a_death_with_such_a_state_says_why_it_cannot_go_on():
    def step(state, number):
        state.value = datetime.date(2000, 1, 1)
        yield os.getpid()

    with hr.ext.scan(hr.range(10**9), step, Anything()).prefetch(2) as loader:
        elements = iter(loader)
        os.kill(next(elements), signal.SIGKILL)
        with pytest.raises(hr.HeadraceError, match="type date"):
            list(elements)


def test_a_state_that_grows_is_taken_ever_more_rarely(monkeypatch):
    def distinct(state, number):
        state.seen.add(number)
        yield number

    lengths, take = [], own_state.saved
    monkeypatch.setattr(
        own_state, "saved", lambda it: lengths.append(len(text := take(it))) or text
    )
    assert len(load(hr.ext.scan(hr.range(5000), distinct, Held()), workers=0)) == 5000
    assert len(lengths) < 2000


def test_another_initial_state_is_refused_and_so_is_one_of_the_class():
    with hr.ext.scan(hr.range(3), extensions.several, Held()).prefetch() as loader:
        state = saved(loader)
    with pytest.raises(hr.StateError, match="initial state"):
        hr.ext.scan(hr.range(3), extensions.several, Held(seen={1})).prefetch().load_state_dict(
            state
        )
    with pytest.raises(TypeError, match="'seen' belongs to the class"):
        hr.ext.scan(
            hr.range(3), print, dataclasses.make_dataclass("S", [], namespace={"seen": set()})()
        )


def test_a_container_is_opened_once_and_a_file_is_rewound(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        for number in range(300):
            archive.writestr(str(number), str(number))
    opened = []
    rows = hr.ext.index_files(
        tmp_path / "a.zip",
        lambda archive: range(len(archive.filelist)),
        lambda archive, number: int(archive.read(archive.filelist[number])),
        opener=lambda file: opened.append(file.name) or zipfile.ZipFile(file),
    )
    assert sorted(rows.shuffle()) == list(rows) == list(range(300)) and len(opened) == 1
    assert load(rows) == list(range(300))
    np.save(tmp_path / "a.npy", np.arange(3))
    rows = hr.ext.index_files(tmp_path / "a.npy", lambda _: range(3), lambda f, i: np.load(f)[i])
    assert list(rows) == [0, 1, 2]
