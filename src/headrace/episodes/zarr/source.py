"""`zarr_episodes`: the episodes of Zarr stores."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

from headrace.api.dataset import Indexed
from headrace.episodes.arrays.layouts import Options, errors_in, tables_in
from headrace.episodes.arrays.meta import path_of
from headrace.episodes.arrays.source import ArrayEpisodes, checked_options, flag
from headrace.episodes.arrays.tables import StepTable
from headrace.episodes.episode import Episode
from headrace.episodes.zarr.chunks import Chunks
from headrace.episodes.zarr.codecs import library
from headrace.episodes.zarr.listing import Location, find_stores
from headrace.episodes.zarr.rows import ZarrMeta, ZarrRows
from headrace.episodes.zarr.stores import Store
from headrace.episodes.zarr.tree import ZarrTree
from headrace.operators.file_sharding import DivisibleByFiles
from headrace.storage import CacheFolder, Paths, StorageOptions, remote_options
from headrace.support.tags import SOURCE, tagged


def zarr_episodes(
    paths: Paths,
    *,
    split: str | None = None,
    max_steps: int | None = None,
    groups: str | None = None,
    ends: str | Sequence[str] | None = None,
    final_step: bool = False,
    bgr: bool | None = None,
    fill_missing: bool = False,
    storage_options: StorageOptions = None,
    local_cache: CacheFolder = None,
    local_cache_size: int | str = "100GB",
) -> Indexed[Episode]:
    """The episodes of Zarr stores, such as the replay buffers of Diffusion Policy and UMI.

    There, each array under `data` is a column, and `meta/episode_ends` divides its rows. The other
    layouts of `hdf5_episodes` are read too, with the same options. Columns are read, and frames
    decoded, only when they are asked for.

    An episode's `meta` has `file`, `episode`, the attributes, and the store's other arrays in full.
    If such an array has an entry for each episode, index it with `meta["episode"]`.

    Args:
        paths: A folder or a zip; or a glob, a brace range, an fsspec URL or a list of them.
        fill_missing: Reads a chunk that is not there as the array's fill value. Zarr 3 leaves out
            the chunks that hold nothing else, but so does a copy that was cut short.
        storage_options: For fsspec, such as credentials.
        local_cache: A folder in which to keep what is fetched from URLs, for all ranks and runs.
        local_cache_size: The most that it holds. What was used longest ago makes room.

    >>> import numpy as np, zarr
    >>> root = zarr.open_group("push.zarr", mode="w")
    >>> root["data/action"] = np.ones((30, 2))
    >>> root["meta/episode_ends"] = np.array([20, 30])
    >>> list(hr.zarr_episodes("push.zarr"))
    [<Episode of 20 steps: action>, <Episode of 10 steps: action>]
    """
    arguments = checked_options(split, max_steps, groups, ends, final_step, bgr)
    flag(fill_missing, "fill_missing")
    library()
    options = remote_options(storage_options, local_cache, local_cache_size)
    return Indexed(ZarrEpisodes(find_stores(paths, options), arguments, fill_missing))


class _ListedStore(NamedTuple):
    store: Store
    arrays: dict[str, Chunks]
    attributes: dict[str, str]
    """The attributes of each table's group, as JSON."""


def _survey(
    locations: list[Location], arguments: dict[str, Any], fill_missing: bool, number: int
) -> tuple[_ListedStore, list[StepTable]]:
    location = locations[number]
    with errors_in(location.ref):
        store, files = location.list()
        tree = ZarrTree(store, files, fill_missing)
        tables = tables_in(tree, Options(**arguments))
    attributes = {table.group: tree.attributes_of(table.group) for table in tables}
    return _ListedStore(store, tree.arrays, attributes), tables


@tagged("episodes.zarr.source.ZarrEpisodes", f"{SOURCE} hidden=prepass _arguments")
class ZarrEpisodes(DivisibleByFiles, ArrayEpisodes[_ListedStore]):
    files_are = "stores"

    def __init__(
        self, locations: list[Location], arguments: dict[str, Any], fill_missing: bool
    ) -> None:
        survey = functools.partial(_survey, locations, arguments, fill_missing)
        super().__init__("zarr_episodes", "Indexing Zarr stores", len(locations), survey, arguments)
        self._locations = locations
        self._fill_missing = fill_missing

    def file_count(self) -> int:
        return len(self._locations)

    def only_files(self, chosen: slice) -> ZarrEpisodes:
        return ZarrEpisodes(self._locations[chosen], self._arguments, self._fill_missing)

    def locate(
        self,
        file: _ListedStore,
        table: StepTable,
        episode: str | int | None,
        start: int,
        length: int,
    ) -> tuple[list[ZarrRows], ZarrMeta]:
        rows = []
        for field in table.fields:
            chunks = file.arrays[path_of(table.group, field.names)]
            rows.append(ZarrRows(chunks, episode, start, length + (field.names in table.longer)))
        other = [(names, file.arrays[path_of(table.group, names)]) for names in table.other]
        return rows, ZarrMeta(file.store, episode, file.attributes[table.group], other)
