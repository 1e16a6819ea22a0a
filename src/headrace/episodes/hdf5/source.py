"""`hdf5_episodes`: the episodes of HDF5 files."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

from headrace.api.dataset import Indexed
from headrace.episodes.arrays.layouts import Options, errors_in, tables_in
from headrace.episodes.arrays.source import ArrayEpisodes, checked_options
from headrace.episodes.arrays.tables import StepTable
from headrace.episodes.episode import Episode
from headrace.episodes.hdf5.files import Hdf5File, library
from headrace.episodes.hdf5.rows import Hdf5Meta, Hdf5Rows
from headrace.episodes.hdf5.tree import Hdf5Tree
from headrace.operators.file_sharding import DivisibleByFiles
from headrace.storage import CacheFolder, FileRef, Paths, StorageOptions, remote_options, resolve
from headrace.support.tags import SOURCE, tagged


def hdf5_episodes(
    paths: Paths,
    *,
    split: str | None = None,
    max_steps: int | None = None,
    groups: str | None = None,
    ends: str | Sequence[str] | None = None,
    final_step: bool = False,
    bgr: bool | None = None,
    storage_options: StorageOptions = None,
    local_cache: CacheFolder = None,
    local_cache_size: int | str = "100GB",
) -> Indexed[Episode]:
    """The episodes of HDF5 files, such as those of robomimic, ALOHA, DROID, Minari or D4RL.

    A file is one episode, has a group for each, or holds them end to end. Its contents tell which.
    A column's path is its dataset's, such as `"obs/agentview_image"`. Columns are read, and images
    decoded, only when they are asked for.

    An episode has a step for each row of `actions`, `action` or `joint_action`, or without those,
    of `obs`, `observations` or `observation`. Its `meta` has `file`, `episode` (the group's name,
    or its number in the file), the attributes of its group and that group's parents, and the
    datasets that are not columns. `meta["attributes"]` has the attributes of what lies inside the
    group, by path.

    A dataset that you give as `ends` is read by the end of its name:

    - `ends`: the row after each episode.
    - `len`, `lens`, `length` or `lengths`: the length of each episode.
    - `start`, `starts` or `first`: the first row of each episode, or a flag on that row.
    - `_index`, `_idx`, `_id` or `_ids`: the episode number of each row.
    - Anything else: a flag on the last row of each episode.

    Args:
        paths: A path, a glob, a brace range, an fsspec URL or a list of them.
        split: The name of a list of episodes under `mask`, such as robomimic's `"train"`.
        max_steps: For episodes that lie end to end, also ends one at this length.
        groups: A pattern for the groups that are episodes, such as `"runs/*"`.
        ends: The datasets that tell where episodes end, such as `"dones"`. With `[]`, a file is
            one episode.
        final_step: For episodes with one observation more than actions, makes that a step of its
            own, as RLDS does. By default it is the last row of columns such as `next_obs`.
        bgr: True for JPEG and PNG files that OpenCV wrote from RGB frames, which swaps red and
            blue. By default it is true for the files of ALOHA and RoboTwin.
        storage_options: For fsspec, such as credentials.
        local_cache: A folder in which to keep what is fetched from URLs, for all ranks and runs.
        local_cache_size: The most that it holds. What was used longest ago makes room.

    >>> import h5py, numpy as np
    >>> with h5py.File("lift.hdf5", "w") as file:
    ...     file["data/demo_0/actions"] = np.zeros((20, 7))
    >>> list(hr.hdf5_episodes("lift.hdf5"))
    [<Episode of 20 steps: actions>]
    """
    given = checked_options(split, max_steps, groups, ends, final_step, bgr)
    library()
    arguments = {"split": None, "max_steps": None} | given  # saved states always have these two
    options = remote_options(storage_options, local_cache, local_cache_size)
    return Indexed(Hdf5Episodes(resolve(paths, options), arguments))


def _tables(
    paths: list[FileRef], arguments: dict[str, Any], number: int
) -> tuple[Hdf5File, list[StepTable]]:
    file = Hdf5File(paths[number], paths[number].stamp())
    with errors_in(file.path), file.opened() as opened:
        return file, tables_in(Hdf5Tree(opened), Options(**arguments))


@tagged("episodes.hdf5.source.Hdf5Episodes", f"{SOURCE} hidden=prepass _arguments")
class Hdf5Episodes(DivisibleByFiles, ArrayEpisodes[Hdf5File]):
    def __init__(self, paths: list[FileRef], arguments: dict[str, Any]) -> None:
        survey = functools.partial(_tables, paths, arguments)
        super().__init__("hdf5_episodes", "Indexing HDF5 files", len(paths), survey, arguments)
        self._paths = paths

    def file_count(self) -> int:
        return len(self._paths)

    def only_files(self, chosen: slice) -> Hdf5Episodes:
        return Hdf5Episodes(self._paths[chosen], self._arguments)

    def locate(
        self, file: Hdf5File, table: StepTable, episode: str | int | None, start: int, length: int
    ) -> tuple[list[Hdf5Rows], Hdf5Meta]:
        rows = Hdf5Rows(file, table.group, episode, start, length)
        longer = rows._replace(length=length + 1) if table.longer else rows
        of_fields = [longer if field.names in table.longer else rows for field in table.fields]
        return of_fields, Hdf5Meta(rows, table.other)
