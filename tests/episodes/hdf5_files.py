"""Writes small HDF5 files in each layout, and returns what each episode should hold."""

import io

import h5py
import numpy as np
from PIL import Image

STORAGES = {
    "contiguous": lambda shape: {},
    "a row to a chunk": lambda shape: {"chunks": (1, *shape[1:])},
    "chunks that cut rows": lambda shape: {"chunks": (4, *(-(-n // 2) for n in shape[1:]))},
    "gzip": lambda shape: {"compression": "gzip", "shuffle": True, "fletcher32": True},
}


def frames(rng, length):
    """Mostly red, so that swapped channels show."""
    return rng.integers(0, 40, (length, 32, 48, 3), np.uint8) + np.uint8([200, 100, 0])


def encode(pixels, kind="JPEG"):
    stream = io.BytesIO()
    Image.fromarray(np.ascontiguousarray(pixels)).save(stream, kind)
    return stream.getvalue()


def decode(data):
    return np.asarray(Image.open(io.BytesIO(data)))


def padded(files):
    width = max(map(len, files))
    return np.stack([np.frombuffer(each.ljust(width, b"\0"), np.uint8) for each in files])


def store(group, columns, storage="contiguous"):
    for path, values in columns.items():
        options = STORAGES[storage](values.shape) if len(values) else {}
        limit = {"maxshape": (None, *values.shape[1:])} if options else {}
        group.create_dataset(path, data=values, **options, **limit)
    return columns


def write_robomimic(path, lengths, storage="contiguous", **options):
    rng, episodes = np.random.default_rng(0), []
    with h5py.File(path, "w", **options) as file:
        file.create_group("data").attrs["env_args"] = '{"env_name": "Lift"}'
        for number, length in enumerate(lengths):
            group = file.create_group(f"data/demo_{number}")
            group.attrs["num_samples"] = length
            columns = {
                "actions": rng.random((length, 7)),
                "dones": np.arange(length) == length - 1,
                "obs/image": frames(rng, length),
                "obs/position": rng.random((length, 3), np.float32),
            }
            episodes.append(store(group, columns, storage))
    return episodes


def write_aloha(path, length, storage="a row to a chunk", seed=0, **options):
    rng = np.random.default_rng(seed)
    with h5py.File(path, "w", **options) as file:
        file.attrs["sim"] = True
        columns = {
            "action": rng.random((length, 14), np.float32),
            "observations/images/top": frames(rng, length),
            "observations/qpos": rng.random((length, 14), np.float32),
        }
        return store(file, columns, storage)


def write_flat(path, lengths, storage="gzip"):
    """Episodes end by each flag in turn, and the last by the end of the file."""
    rng, ends = np.random.default_rng(0), np.cumsum(lengths)
    rows = np.arange(1, ends[-1] + 1)
    columns = {
        "actions": rng.random((len(rows), 2), np.float32),
        "infos/view": frames(rng, len(rows)),
        "observations": rng.random((len(rows), 5), np.float32),
        "terminals": np.isin(rows, ends[:-1][::2]),
        "timeouts": np.isin(rows, ends[:-1][1::2]).astype(np.float32),
    }
    with h5py.File(path, "w") as file:
        store(file, columns, storage)
    spans = zip(ends - lengths, ends, strict=True)
    return [{name: values[a:b] for name, values in columns.items()} for a, b in spans]


def write_minari(path, lengths):
    """Observations and infos have one more row than actions, and pictures are JPEG files."""
    rng, episodes = np.random.default_rng(0), []
    with h5py.File(path, "w", track_order=True) as file:
        for number, length in enumerate(lengths):
            group = file.create_group(f"episode_{number}")
            group.attrs.update({"id": number, "seed": 7 * number, "total_steps": length})
            columns = {
                "actions/_index_0": rng.integers(0, 3, length),
                "actions/_index_1": rng.random((length, 2), np.float32),
                "infos/distance": rng.random(length + 1),
                "observations/state": rng.random((length + 1, 4)),
                "rewards": rng.random(length),
                "terminations": np.arange(length) == length - 1,
                "truncations": np.zeros(length, bool),
            }
            store(group, columns, "a row to a chunk")
            files = list(map(encode, frames(rng, length + 1)))
            ragged = np.fromiter((np.frombuffer(each, "u1") for each in files), object)
            group["observations/view"] = ragged.astype(h5py.vlen_dtype("u1"))
            episodes.append(columns | {"observations/view": np.stack(list(map(decode, files)))})
    return episodes


def edit(path, datasets):
    """None removes one."""
    with h5py.File(path, "a") as file:
        for name, value in datasets.items():
            if name in file:
                del file[name]
            if value is not None:
                file[name] = value
