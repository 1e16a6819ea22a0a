"""What the writers share: kills, errors, full disks, and folders that are in the way."""

import contextlib
import errno
import os
import signal
import subprocess

import numpy as np
import pytest
from support import Log, full_text, run_script, shown_on_terminal, start_script
from written_cases import bytes_in, everything_in, plain

import headrace as hr
from headrace.formats.writing import driver

WRITERS = {"lerobot": hr.write_lerobot, "rlds": hr.write_rlds}
READERS = {"lerobot": hr.lerobot, "rlds": hr.rlds}

# It kills itself at the given call of a function of the machinery, or else writes all.
SCRIPT = """
from pathlib import Path
from headrace.episodes.writing.lerobot import packing, writer
from headrace.formats.records import shard_writer
from headrace.formats.writing import drafts, driver

driver.SAVE_SECONDS, writer.MOST_EPISODES_PER_FILE, shard_writer.SHARD_BYTES = 0, 3, 2500

if where := os.environ.get("KILL"):
    owner, name, count = where.split()
    owner, calls = eval(owner), iter(range(int(count), -1, -1))
    real = getattr(owner, name)

    def deadly(*arguments, **options):
        result = real(*arguments, **options)
        if next(calls) == 1:
            os.killpg(0, signal.SIGKILL)
        return result

    setattr(owner, name, deadly)


def make(number):
    with open("made", "a") as log:
        print(number, file=log)
    time.sleep(0.01)  # or a block would take many
    camera = np.full((3, 64, 64, 3), 20 * number, np.uint8)
    return hr.Episode({"x": [number] * 3, "camera": camera}, {"fps": 5, "task": f"t{number // 2}"})


episodes = hr.range(10).filter(lambda number: number != 1).map(make)
kind, workers = os.environ["KIND"], int(os.environ["WORKERS"])
if kind == "tfrecord":
    rows = episodes.map(lambda episode: {"x": episode["x"]})
    hr.write_tfrecord(rows, "out/rows.gz", shards=2, workers=workers)
else:
    getattr(hr, f"write_{kind}")(episodes, "out", workers=workers)
"""

KILLS = [
    ("lerobot", "drafts.DraftFolder save 5", 2),
    ("lerobot", "drafts.DraftFolder close_segment 2", 0),
    ("lerobot", "packing.Mp4Writer add 5", 0),
    ("lerobot", "packing.Packer pack 3", 0),
    ("lerobot", "writer write_meta 1", 0),
    ("rlds", "drafts.DraftFolder append 6", 2),
    ("rlds", "Path rename 1", 0),
    ("rlds", "drafts.DraftFolder move_to 1", 0),
    ("tfrecord", "drafts.DraftFolder append 6", 0),
]


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory):
    found = {}

    def files_of(kind):
        if kind not in found:
            folder = tmp_path_factory.mktemp(kind)
            run_script(folder, SCRIPT, env=os.environ | {"KIND": kind, "WORKERS": "0"})
            found[kind] = bytes_in(folder / "out")
        return found[kind]

    return files_of


@pytest.mark.parametrize(("kind", "where", "workers"), KILLS)
def test_a_killed_run_goes_on_where_it_stopped(tmp_path, undisturbed, kind, where, workers):
    env = os.environ | {"KIND": kind, "WORKERS": str(workers)}
    with start_script(tmp_path, SCRIPT, env=env | {"KILL": where}) as process:
        assert process.wait(100) == -signal.SIGKILL, process.stderr.read()
    assert "move_to" in where or not list(tmp_path.glob("out/[!.]*"))
    (tmp_path / "made").write_text("")
    run_script(tmp_path, SCRIPT, env=env, may_say=r"Going on with .* after [4-9] \w+\.\n")
    # The first is made again to see that it is the same, and its block may hold the second.
    assert not {"3", "4"} & set(Log(tmp_path / "made").lines())
    assert bytes_in(tmp_path / "out") == undisturbed(kind)
    assert {path.name for path in tmp_path.iterdir()} == {"made", "out", "script.py"}


@pytest.fixture
def keeping(monkeypatch):
    monkeypatch.setattr(driver, "SAVE_SECONDS", 0)
    monkeypatch.setattr(driver, "WORTH_KEEPING_SECONDS", 0)


def flaky(first):
    def make(number):
        if number == 3 and "FLAKY" in os.environ:
            raise ConnectionError("The server has gone.")
        return plain(first + number)

    return hr.range(5).map(make)


@pytest.mark.parametrize("kind", WRITERS)
@pytest.mark.parametrize(("first", "says"), [(0, "Going on with"), (7, "anew")])
def test_after_an_error_only_the_same_data_goes_on(tmp_path, keeping, capsys, kind, first, says):
    with pytest.MonkeyPatch.context() as patch, pytest.raises(ConnectionError) as caught:
        patch.setenv("FLAKY", "1")
        WRITERS[kind](flaky(0), tmp_path, workers=0)
    [draft] = tmp_path.iterdir()
    assert f"{draft} holds the first 3 episodes. Run the same again" in full_text(caught.value)
    WRITERS[kind](flaky(first), tmp_path, workers=0)
    assert says in capsys.readouterr().err and not list(tmp_path.glob(".*"))
    assert [each["x"][0] / 100 for each in READERS[kind](tmp_path)] == list(range(first, first + 5))


@pytest.mark.parametrize("is_random", [False, True])
def test_what_a_function_reads_for_itself_is_not_mixed(tmp_path, keeping, monkeypatch, is_random):
    def make(number):
        if number == 3 and os.environ["OFFSET"] == "0":
            raise ConnectionError
        noise = np.random.default_rng().random(5) * is_random
        return plain(int(os.environ["OFFSET"]), noise=noise)

    for offset in "01":
        monkeypatch.setenv("OFFSET", offset)
        with contextlib.suppress(ConnectionError):
            hr.write_rlds(hr.range(5).map(make), tmp_path, workers=0)
    offsets = [each["x"][0] / 100 for each in hr.rlds(tmp_path)]
    assert offsets == ([0, 0, 0, 1, 1] if is_random else [1] * 5)


@pytest.mark.parametrize("kind", WRITERS)
def test_a_full_disk_names_the_episode(tmp_path, kind):
    mount = ["unshare", "-rm", "sh", "-c", 'mount -t tmpfs -o size=1m none disk && exec "$@"', "-"]
    (tmp_path / "disk").mkdir()
    if subprocess.run([*mount, "true"], cwd=tmp_path, capture_output=True).returncode:
        pytest.skip("needs to mount a small file system")
    script = f"""
        def make(number):
            values = np.random.default_rng(number).random((500, 50))
            return hr.Episode({{"x": values}}, {{"fps": 5}})

        for count in 3, 20:  # With LeRobot, the first fails only when its pieces are packed.
            try:
                hr.write_{kind}(hr.range(count).map(make), f"disk/{{count}}", workers=0)
            except OSError as error:
                print(error.errno, error.strerror, [n for n in os.listdir("disk") if n != "3"])
    """
    lines = run_script(tmp_path, script, *mount).splitlines()
    assert len(lines) == 1 + (kind == "lerobot")
    for line in lines:
        assert line.startswith(f"{errno.ENOSPC} No space left on device while episode ")
        assert line.endswith("Make room, or choose another folder. []")


@pytest.mark.parametrize("kind", WRITERS)
def test_nothing_is_overwritten(tmp_path, kind):
    (tmp_path / "notes.txt").write_text("mine")
    for target, message in (
        (tmp_path, "already holds 'notes.txt'"),
        (tmp_path / "notes.txt", "file"),
    ):
        with pytest.raises(FileExistsError, match=message):
            WRITERS[kind](hr.range(1).map(lambda _: 1 / 0), target)
    assert everything_in(tmp_path) == ["notes.txt"]


@pytest.mark.parametrize("kind", WRITERS)
def test_nor_is_what_came_while_it_wrote(tmp_path, kind):
    def while_another_is_written():
        yield plain(0)
        WRITERS[kind]([plain(1)], tmp_path / "other", workers=0).rename(tmp_path / "out")

    with pytest.raises(FileExistsError, match="nothing is overwritten"):
        WRITERS[kind](while_another_is_written(), tmp_path / "out")
    assert READERS[kind](tmp_path / "out")[0]["x"][0] == 100


@pytest.mark.parametrize("kind", WRITERS)
@pytest.mark.parametrize(
    ("episodes", "target", "message"),
    [
        (plain(0), "out", r"got one. Write \[episode\]"),
        ("out", [plain(0)], "episodes and then a folder"),
        (hr.range(1).map(plain).repeat(), "out", "with an end"),
        ([plain(0)], "s3://bucket/out", "local files"),
        ([plain(0)], "", "an empty one"),
    ],
)
def test_a_slip_in_the_arguments(kind, episodes, target, message):
    with pytest.raises((TypeError, ValueError), match=message):
        WRITERS[kind](episodes, target)


def test_a_long_write_shows_its_progress(tmp_path):
    episodes = "hr.range(9).map(lambda n: time.sleep(0.1) or hr.Episode({'x': [n]}))"
    shown = shown_on_terminal(f"hr.write_rlds({episodes}, {str(tmp_path)!r}, workers=0)")
    assert "of 9 episodes" in shown


@pytest.mark.filterwarnings("error")
def test_one_rank_of_many_writes_all(tmp_path, monkeypatch):
    for name, value in {"RANK": "0", "WORLD_SIZE": "4", "LOCAL_WORLD_SIZE": "4"}.items():
        monkeypatch.setenv(name, value)
    assert len(hr.rlds(hr.write_rlds(hr.range(5).shuffle().map(plain), tmp_path / "a"))) == 5
    assert (
        len(hr.tfrecord(hr.write_tfrecord(hr.range(5).map(bytes), tmp_path / "b"), raw=True)) == 5
    )
