"""Writes small Zarr stores with zarr 2 or 3, and returns what each episode should hold."""

import itertools
import tempfile
import zipfile
from pathlib import Path

import numcodecs
import numpy as np
import zarr
from hdf5_files import frames

IS_ZARR_2 = zarr.__version__.startswith("2.")

LZ4 = numcodecs.Blosc("lz4", 5, numcodecs.Blosc.NOSHUFFLE)
ZSTD = numcodecs.Blosc("zstd", 5, numcodecs.Blosc.BITSHUFFLE)
"""Diffusion Policy's default compressor, and the one that it has for disks."""


def group(path, zarr_format=2):
    return zarr.open_group(str(path), mode="a", **{} if IS_ZARR_2 else {"zarr_format": zarr_format})


def put(root, name, values, chunks=None, compressor=LZ4, separator=".", **options):
    """Like zarr 2, it stores the chunks that hold only zeros too."""
    values = np.asarray(values)
    if isinstance(chunks, int):
        chunks = (chunks, *values.shape[1:])
    options |= {"shape": values.shape, "chunks": chunks or tuple(max(1, n) for n in values.shape)}
    options.setdefault("dtype", values.dtype)
    if IS_ZARR_2:
        options |= {"compressor": compressor, "dimension_separator": separator}
        array = root.create(name, overwrite=True, **options)
    else:
        if root.metadata.zarr_format == 2:
            encoding = {"name": "v2", "separator": separator}
            options |= {"compressors": compressor, "chunk_key_encoding": encoding}
        options.setdefault("config", {"write_empty_chunks": True})
        array = root.create_array(name, overwrite=True, **options)
    if values.size:
        array[...] = values
    return array


def write_buffer(path, lengths, zarr_format=2, options=lambda shape: {"chunks": 4}, seed=0):
    """A replay buffer of Diffusion Policy."""
    rng, ends = np.random.default_rng(seed), np.cumsum(lengths)
    columns = {
        "action": rng.random((ends[-1], 2), np.float32),
        "img": frames(rng, ends[-1]),
        "robot/closed": np.arange(ends[-1]) > 5,
        "robot/pose": rng.random((ends[-1], 6)),
    }
    root = group(path, zarr_format)
    for name, values in columns.items():
        put(root, f"data/{name}", values, **options(values.shape))
    put(root, "meta/episode_ends", ends, compressor=None)
    spans = itertools.pairwise([0, *ends])
    return [{name: values[a:b] for name, values in columns.items()} for a, b in spans]


def pack(folder, path, top="", method=zipfile.ZIP_STORED):
    with zipfile.ZipFile(path, "w", method) as archive:
        for file in sorted(Path(folder).rglob("*")):
            archive.write(file, f"{top}{file.relative_to(folder)}")
    return path


def write_zipped_buffer(path, lengths, **options):
    with tempfile.TemporaryDirectory() as folder:
        episodes = write_buffer(folder, lengths, **options)
        pack(folder, path)
    return episodes
