"""What `Episode.show` and `headrace view` put into a page, and where the page goes."""

import base64
import html
import io
import json
import re
import sys
import tempfile

import lerobot_files
import numpy as np
import pytest
from lerobot_files import CAMERA, frame, number_in, png
from PIL import Image
from support import run_script
from tfds_files import SAMPLES, needs_samples

import headrace as hr
from headrace.cli.main import main
from headrace.episodes.pixels.image_list import ImageList
from headrace.episodes.viewing import listing, showing


def parts_of(page):
    found = re.findall(r'<script type="application/json" id="(.*?)">(.*?)</script>', page)
    return {name: json.loads(text) for name, text in found}


def tracks_of(recording):
    return {track["path"]: track for track in recording["tracks"]}


def pixels(picture):
    return np.asarray(Image.open(io.BytesIO(base64.b64decode(picture))))


def numbers(track, key="values"):
    flat = np.frombuffer(base64.b64decode(track[key]), f"<f{track['itemBytes']}")
    return flat.reshape(-1, len(track["names"]))


@pytest.fixture
def shown(tmp_path):
    def show(columns, meta=None):
        episode = columns if isinstance(columns, hr.Episode) else hr.Episode(columns, meta)
        return parts_of(episode.show(tmp_path / "page.html").read_text())["episode-0"]

    return show


@pytest.fixture
def view(tmp_path, capsys):
    def run(*arguments):
        target = tmp_path / "set.html"
        assert main(["view", *map(str, arguments), "-o", str(target), "--json"]) == 0
        return json.loads(capsys.readouterr().out), parts_of(target.read_text())

    return run


def test_every_layout_of_camera_shows_its_own_frames(shown):
    rgb = np.stack([frame(n) for n in (3, 77, 200)])
    cameras = {
        "array": rgb,
        "files": hr.frames(map(png, rgb)),
        "grey_camera": rgb[..., 0],
        "floats": rgb / np.float32(255),
        "channels_first": np.moveaxis(rgb, -1, 1),
        "alpha": np.concatenate([rgb, rgb[..., :1]], -1),
        "history": np.stack([rgb, 0 * rgb], 1),
        "unequal": [rgb[0], rgb[1].repeat(2, 1), rgb[2]],
    }
    tracks = tracks_of(shown(cameras))
    for path in cameras:
        assert [number_in(pixels(each)) for each in tracks[path]["frames"]] == [3, 77, 200], path
    assert [path for path in cameras if tracks[path]["notes"]] == ["alpha", "history"]


def test_depth_has_one_scale_for_all_frames(shown):
    depth = np.float32([500, 1000, 1500])[:, None, None] + np.zeros((3, 32, 32), np.float32)
    depth[1, :16] = np.nan
    track = tracks_of(shown({"depth": depth}, {"units": {"depth": "mm"}}))["depth"]
    near, middle, far = (pixels(each).astype(int) for each in track["frames"])
    assert track["range"] == "500 to 1500 mm"
    colours = near[0, 0], middle[0, 0], middle[-1, 0], far[0, 0]
    assert np.allclose(colours, [[68, 1, 84], [0, 0, 0], [33, 145, 140], [253, 231, 37]], atol=4)


def test_an_absent_camera_is_one_frame(shown):
    absent = np.broadcast_to(np.uint8(0), (100_000, 480, 640, 3))
    recording = shown({"camera": absent})
    [track] = recording["tracks"]
    assert (track["steps"], track["notes"]) == ([0], ["Blank at every step."])
    assert not recording["isThinned"]


def test_a_damaged_frame_costs_only_itself(shown):
    files = [png(frame(n)) for n in range(6)]
    files[0], files[3] = files[0][:200], files[3][:200]
    [track] = shown({"camera": hr.frames(files)})["tracks"]
    said = [
        each["error"][:9] if isinstance(each, dict) else number_in(pixels(each))
        for each in track["frames"]
    ]
    assert said == ["In file 0", 1, 2, "In file 3", 4, 5]


def test_columns_keep_their_values_and_names(shown):
    action = np.array([[1 + 1e-12, np.nan], [-np.inf, 2.0]])
    columns = {
        "action": action,
        "renamed": action,
        "embedding": np.arange(1024, dtype=np.float16).reshape(2, 512),
        "done": [False, True],
        "same": [7, 7],
        "ragged": [np.arange(2), np.arange(20)],
        "raw": [b"text", b"\xff\xfe"],
        "nothing": np.zeros((2, 0)),
    }
    names = {"action": ["x", "y"], "renamed": ["too few"]}
    recording = shown(columns, {"names": names, "fps": float("nan")})
    tracks = tracks_of(recording)
    np.testing.assert_array_equal(numbers(tracks["action"]), action)
    assert (tracks["action"]["names"], tracks["renamed"]["names"]) == (["x", "y"], ["[0]", "[1]"])
    assert tracks["action"]["notes"] == ["NaN or infinite values, marked in red: 2."]
    np.testing.assert_array_equal(numbers(tracks["embedding"]), columns["embedding"][:, :16])
    assert "first 16 of 512 dimensions" in tracks["embedding"]["notes"][0]
    assert tracks["done"]["isBool"] and tracks["same"]["isConstant"]
    assert tracks["ragged"]["texts"][1] == "shape (20,): [0, 1, 2, 3, 4, 5, 6, 7, ...]"
    assert tracks["raw"]["texts"] == ["text", "2 bytes"]
    assert tracks["nothing"]["texts"] == ["shape (0,): []"]
    assert (recording["fps"], recording["hasFps"]) == (10, False)


def test_columns_that_are_left_out_are_counted(shown):
    recording = shown({f"c{n}": [0, 1] for n in range(130)})
    assert len(recording["tracks"]) == 100
    assert recording["notes"][0].startswith("Columns left out: 30, from c100 on.")


def test_a_long_episode_fits_and_keeps_its_spikes(shown, tmp_path, monkeypatch):
    monkeypatch.setattr(showing, "PAGE_BYTES", 500_000)
    decoded, decode = [], ImageList._decoded
    monkeypatch.setattr(
        ImageList, "_decoded", lambda *given: decoded.append(given[1]) or decode(*given)
    )
    clip = hr.Episode({"camera": hr.frames(png(frame(n)) for n in range(16))})
    steps = np.arange(150_000)
    x = np.zeros(len(steps), np.float32)
    x[65_537], x[100_001] = 9, np.nan
    task = np.where(steps < 70_001, "reach", "lift")
    recording = shown(clip[steps % 16].replace({"x": x, "task": task}))
    assert (tmp_path / "page.html").stat().st_size <= 500_000 and recording["isThinned"]
    camera, plot = (tracks_of(recording)[path] for path in ("camera", "x"))
    assert [number_in(pixels(each)) for each in camera["frames"]] == [
        step % 16 for step in camera["steps"]
    ]
    assert len(decoded) <= 1 + len(steps[:: camera["stride"]]) < 200
    assert numbers(plot, "greatest")[65_537 // plot["stride"]] == 9
    flaws = np.frombuffer(base64.b64decode(plot["flaws"]), bool)
    assert flaws.nonzero()[0].tolist() == [100_001 // plot["stride"]]
    assert recording["task"]["steps"] == [0, 70_001]


def test_the_bound_holds_when_the_first_frame_misleads(shown, tmp_path, monkeypatch):
    monkeypatch.setattr(showing, "PAGE_BYTES", 400_000)
    noise = np.random.default_rng(0).integers(0, 256, (300, 64, 64, 3), np.uint8)
    noise[0] = 0
    assert shown({"camera": noise})["isThinned"]
    assert 200_000 < (tmp_path / "page.html").stat().st_size <= 400_000


def test_a_script_with_no_path_gets_a_new_file(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.delitem(sys.modules, "IPython", raising=False)
    first, second = (hr.Episode({"x": range(n)}).show() for n in (2, 3))
    lengths = [parts_of(each.read_text())["episode-0"]["length"] for each in (first, second)]
    assert lengths == [2, 3] and tmp_path in first.parents
    assert first.as_uri() in capsys.readouterr().err
    with pytest.raises(IsADirectoryError, match=r"episode\.html"):
        hr.Episode({}).show(tmp_path)


@pytest.mark.framework
def test_a_notebook_displays_each_episode_in_a_frame_of_its_own(tmp_path):
    pytest.importorskip("ipykernel")
    script = """
import json, os, pathlib
os.environ["IPYTHONDIR"] = "."
from ipykernel.inprocess import InProcessKernelManager
manager = InProcessKernelManager()
manager.start_kernel()
client = manager.client()
client.start_channels()
client.execute('''
import headrace as hr
hr.Episode({"task": ["it's &amp; <b>"]}).show()
hr.Episode({"task": ["second"]}).show()
''')
outputs = [each["content"].get("data") for each in client.iopub_channel.get_msgs()]
pages = [each["text/html"] for each in outputs if each]
pathlib.Path("outputs.json").write_text(json.dumps(pages))
"""
    run_script(tmp_path, script, may_say="(?s).*")  # The kernel has warnings of its own.
    tasks = []
    for output in json.loads((tmp_path / "outputs.json").read_text()):
        pattern = r"<iframe [^<>]*sandbox='allow-scripts' srcdoc='([^'<>]*)'[^<>]*></iframe>"
        page = html.unescape(re.fullmatch(pattern, output)[1])
        tasks += parts_of(page)["episode-0"]["task"]["texts"]
    assert tasks == ["it's &amp; <b>", "second"]


def test_view_goes_on_past_missing_and_damaged_files(tmp_path, view):
    root = lerobot_files.write_dataset(tmp_path / "data", "v2.1", [5, 4, 3, 6])
    next(root.rglob("episode_000001.mp4")).unlink()
    next(root.rglob("episode_000002.parquet")).write_bytes(b"damaged")
    outcome, parts = view(root, "--episodes", "1:")
    assert (outcome["listed"], outcome["unreadable"]) == ([1, 2, 3], [1, 2])
    assert "episode_000001.mp4" in tracks_of(parts["episode-0"])[CAMERA]["frames"][0]["error"]
    assert "episode_000002.parquet" in json.dumps([parts["index"], parts.get("episode-1")])
    row, camera = parts["index"]["rows"][2], tracks_of(parts["episode-2"])[CAMERA]
    assert (row["length"], row["task"], number_in(pixels(row["thumbnail"]))) == (6, "pick", 12)
    assert [number_in(pixels(each)) for each in camera["frames"]] == list(range(12, 18))


def test_view_refuses_to_write_over_data(tmp_path, capsys):
    root = lerobot_files.write_dataset(tmp_path / "data", "v2.1", [2])
    assert main(["view", str(root), "-o", str(root / "meta/info.json")]) == 2
    assert "to end in .html" in capsys.readouterr().err
    assert len(hr.lerobot(root)) == 1


def test_a_large_set_is_shown_in_part_and_says_so(monkeypatch):
    monkeypatch.setattr(listing, "PAGE_BYTES", 4_000_000)
    opened, episode = [], hr.Episode({"camera": np.stack([frame(n) for n in range(10)])})
    episodes = hr.range(10_000).map(lambda n: opened.append(n) or episode)
    made = listing.listing_of("many", range(10_000), episodes, [])
    assert opened == made.listed == list(range(200))
    played, index = len(made.played), parts_of(made.page.decode())["index"]
    assert 8 <= played < 100 and len(made.page) <= 4_000_000
    assert all(row["thumbnail"] for row in index["rows"])
    assert re.search(r"first 200 of 10,000 .* --episodes 200:400", index["notes"][0])
    assert re.search(rf"first {played}, .* --episodes {played}:{2 * played}", index["notes"][1])


@needs_samples
def test_the_real_samples(view):
    outcome, parts = view(SAMPLES / "lerobot/v21_g1", "--episodes", "28:30")
    tracks = tracks_of(parts["episode-1"])
    assert (outcome["played"], outcome["unreadable"]) == ([28, 29], [28])
    camera = tracks["observation.images.cam_high"]
    assert (camera["stride"], camera["errors"]) == (1, 0)
    last = hr.lerobot(SAMPLES / "lerobot/v21_g1")[29]["observation.images.cam_high"][-1]
    assert np.abs(pixels(camera["frames"][-1]).astype(int) - last).mean() < 3
    assert tracks["action"]["names"][3] == "kLeftElbow"
    outcome, parts = view(SAMPLES / "tfds/octo/bridge_dataset")
    assert (len(outcome["played"]), outcome["unreadable"], outcome["thinned"]) == (25, [], [])
    assert parts["index"]["rows"][3]["task"] == "turn lever vertical to front"
