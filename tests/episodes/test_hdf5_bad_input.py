"""What is wrong with an HDF5 file is said, with its place."""

import h5py
import numpy as np
import pytest
from hdf5_files import edit, encode, padded, write_aloha, write_flat, write_robomimic
from support import load

import headrace as hr

TOP = "observations/images/top"
DEMO = "data/demo_1"


@pytest.fixture
def path(tmp_path):
    write_robomimic(tmp_path / "a.hdf5", [2, 3])
    return tmp_path / "a.hdf5"


def assert_fails(path, pattern, **options):
    with pytest.raises(hr.DataError, match=pattern) as caught:
        [(list(episode), episode.meta) for episode in hr.hdf5_episodes(path, **options)]
    assert str(path) in str(caught.value)


@pytest.mark.parametrize(
    ("content", "says"),
    [
        (b"", "It is empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "Git LFS pointer"),
        (b"PAR1" * 500, "a Parquet file"),
        (slice(-100), "truncated file.*Download it again"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_file_that_is_not_hdf5(path, content, says):
    path.write_bytes(path.read_bytes()[content] if isinstance(content, slice) else content)
    assert_fails(path, f"cannot be read as HDF5.*{says}")


def test_a_bad_file_fails_under_any_executor(path, executor):
    (path.parent / "b.hdf5").write_bytes(b"")
    with pytest.raises(hr.DataError, match=r"b\.hdf5.*It is empty"):
        load(hr.hdf5_episodes(path.parent / "*.hdf5"), **executor)


@pytest.mark.parametrize(
    ("changes", "says"),
    [
        ({"data": None, "x": [1]}, "Expected actions or observations.*holds 'x'.*groups="),
        ({"data/total": 5}, "episode 'total'.*to be a group"),
        ({"data/demo_2/x": [1]}, "episode 'demo_2'.*to give its length"),
        ({f"{DEMO}/actions": np.zeros((4, 7))}, "'demo_1'.*num_samples is 3, but 'actions' has 4"),
        ({f"{DEMO}/obs/position": np.zeros(2)}, "field 'obs/position'.*3 steps, but it has 2"),
        ({f"{DEMO}/text": np.array([b"a", b"b", b"\xff"])}, "step 2, field 'text'.*UTF-8"),
        ({f"{DEMO}/x": h5py.SoftLink("/gone")}, "demo_1/x' is a link to.*gone.*not there"),
        ({f"{DEMO}/x": h5py.SoftLink("x")}, "more than 16 links"),
        ({f"{DEMO}/obs/up": h5py.SoftLink(f"/{DEMO}")}, "at most 16 levels"),
    ],
)
def test_a_wrong_structure(path, changes, says):
    edit(path, changes)
    assert_fails(path, says)


@pytest.mark.parametrize(
    ("changes", "says"),
    [
        ({"timeouts": np.zeros(4)}, "'timeouts' to have a flag for each of 5 steps"),
        ({"terminals": np.array([b"no"] * 5)}, "'terminals' to have a flag"),
        ({"terminals": [0, 0, np.nan, 0, 1]}, "0 or 1 in 'terminals', but row 2 has nan"),
        ({"observations": np.zeros(6)}, "episode 0, field 'observations'.*but it has 6"),
    ],
)
def test_a_wrong_flat_file(path, changes, says):
    write_flat(path, [2, 3])
    edit(path, changes)
    assert_fails(path, says)


def test_wrong_options(path):
    edit(path, {"mask/train": np.array([b"demo_0", b"demo_7"]), "mask/valid": np.array([], "S")})
    assert_fails(path, "no split 'test'.*has 'train', 'valid'", split="test")
    assert_fails(path, "lists 'demo_7', which it lacks", split="train")
    assert_fails(path, "`max_steps` is for a file of episodes that lie end to end", max_steps=5)
    write_flat(path, [2])
    assert_fails(path, "`split` is for a file with a group for each", split="train")
    with pytest.raises(ValueError, match="max_steps"):
        hr.hdf5_episodes(path, max_steps=0)
    with pytest.raises(TypeError, match="split"):
        hr.hdf5_episodes(path, split=1)


def test_an_unknown_path_suggests_the_nearest(path):
    with pytest.raises(hr.DataError, match="Did you mean 'actions'"):
        hr.steps(hr.hdf5_episodes(path), {"action": 0})[0]


@pytest.mark.parametrize("way", ["link", "demo", "data", "soft link", "virtual", "storage"])
def test_a_file_leads_to_no_other(path, way):
    other = path.parent / "other.hdf5"
    write_robomimic(other, [2, 3])
    link = h5py.ExternalLink(str(other), f"/{DEMO}")
    with h5py.File(path, "a") as file:
        if way == "virtual":
            layout = h5py.VirtualLayout((3, 7), "f8")
            layout[:] = h5py.VirtualSource(str(other), f"{DEMO}/actions", (3, 7))
            file[DEMO].create_virtual_dataset("x", layout)
        elif way == "storage":
            file[DEMO].create_dataset("x", (3,), "u1", external=[(str(other), 0, 3)])
    changes = {
        "link": {f"{DEMO}/obs/x": link},
        "demo": {"data/demo_2": link},
        "data": {"data": h5py.ExternalLink(str(other), "/data")},
        "soft link": {"aside": link, f"{DEMO}/x": h5py.SoftLink("/aside/actions")},
    }
    edit(path, changes.get(way, {}))
    assert_fails(path, r"other\.hdf5', but only the files in `paths` are read")


@pytest.mark.parametrize(
    ("name", "shape", "says"),
    [
        ("action", (10**12, 2), "claims 1,000,000,000,000 steps"),
        ("terminals", (10**12,), "claims 1,000,000,000,000 steps"),
        ("x", (2, 10**6, 10**6), "bytes a step, but the limit"),
        ("x", (10**6, 10**6), "part of meta.*over the limit"),
    ],
)
def test_absurd_sizes_are_refused_unread(path, name, shape, says):
    write_aloha(path, 2)
    edit(path, {name: None})
    with h5py.File(path, "a") as file:
        file.create_dataset(name, shape, "u1", chunks=True)
    assert_fails(path, says)


def test_links_that_multiply_paths(path):
    with h5py.File(path, "a") as file:
        group = file[DEMO]
        for _ in range(15):
            group["b"] = group["c"] = inner = group.create_group("a")
            group = inner
    assert_fails(path, "at most 10,000 groups and datasets")


def test_what_cannot_be_read_fails_only_when_asked_for(path):
    with h5py.File(path, "a") as file:
        file[DEMO].create_dataset("references", (3,), h5py.ref_dtype)
        file[DEMO].create_dataset("packed", (3,), "f", compression=399, allow_unknown_filter=True)
    episode = hr.hdf5_episodes(path)[1]
    assert len(list(episode.keep(["actions", "obs"]))) == 3
    for name, says in ("references", "got references"), ("packed", "399.*install hdf5plugin"):
        with pytest.raises(hr.DataError, match=f"'demo_1', field '{name}'.*{says}"):
            episode[name]


@pytest.mark.parametrize("step", [0, 2])
@pytest.mark.parametrize("damage", ["cut", "zeros", "size"])
def test_a_bad_frame_spares_the_others(path, step, damage):
    pixels = write_aloha(path, 4)[TOP]
    stored = list(map(encode, pixels))
    bad = {"cut": stored[0][:-150], "zeros": b"", "size": encode(pixels[0, :8])}
    stored[step] = bad[damage]
    edit(path, {TOP: padded(stored), "compress_len": [[0] * 4]})
    frames = hr.hdf5_episodes(path)[0][TOP]
    assert frames[[1, 3]].shape == pixels[:2].shape
    with pytest.raises(hr.DataError, match=f"a.hdf5, step {step}, field '{TOP}'"):
        frames[:]


def test_a_camera_that_recorded_nothing(path):
    write_aloha(path, 2)
    edit(path, {TOP: np.zeros((2, 500), np.uint8), "compress_len": [[0, 0]]})
    assert_fails(path, "step 0.*Expected an image")


def test_a_damaged_chunk(path):
    write_aloha(path, 4, "gzip")
    with h5py.File(path) as file:
        offset = file[TOP].id.get_chunk_info(0).byte_offset
    with path.open("r+b") as file:
        file.seek(offset + 20)
        file.write(b"\xff" * 20)
    assert_fails(path, f"step 0, field '{TOP}'.*Download it again")


@pytest.mark.parametrize("storage", ["contiguous", "gzip"])
def test_a_file_that_changes_or_goes(path, storage):
    write_aloha(path, 4, storage)
    episode = hr.hdf5_episodes(path)[0]
    expected = write_aloha(path, 5, storage, seed=1)
    with pytest.raises(hr.DataError, match="has changed since"):
        episode["action"]
    episode = hr.hdf5_episodes(path)[0]
    assert np.array_equal(episode["action"], expected["action"])
    path.unlink()
    with pytest.raises(hr.DataError, match="is missing"):
        episode[TOP][0]
