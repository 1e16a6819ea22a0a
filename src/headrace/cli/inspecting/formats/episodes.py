"""Datasets of episodes."""

import contextlib
import math
import os
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np

import headrace as hr
from headrace.cli.inspecting.code import load
from headrace.cli.inspecting.finding import Found
from headrace.cli.inspecting.reading import EXAMINING_SECONDS, MOST_EXAMINED
from headrace.cli.inspecting.summary import FieldSummary, Summary
from headrace.cli.inspecting.values import FieldSurvey, glimpse, layout
from headrace.data.keys import Positions
from headrace.episodes.arrays.layouts import splits_in
from headrace.episodes.hdf5.files import Hdf5File
from headrace.episodes.hdf5.tree import Hdf5Tree
from headrace.episodes.lerobot.metadata import Metadata
from headrace.episodes.media import Media
from headrace.storage import FileRef, locate
from headrace.support.progress import Progress

_FRAMES_AT_ONCE, _BYTES_AT_ONCE = 32, 32_000_000
_PLAIN = str, int, float


def describe_lerobot(found: Found, summary: Summary, *, verify: bool) -> None:
    note_size(locate(found.paths), summary)
    episodes, summary.load = load("lerobot", found.paths)
    metadata = Metadata(locate(found.paths))
    details = {"version": metadata.version, "fps": metadata.fps, "robot": metadata.robot_type}
    summary.details = {name: value for name, value in details.items() if isinstance(value, _PLAIN)}
    describe_episodes(episodes, summary, verify=verify)


def describe_hdf5(found: Found, summary: Summary, *, verify: bool) -> None:
    episodes, summary.load = load("hdf5_episodes", found.paths)
    describe_episodes(episodes, summary, verify=verify)
    ref = found.refs[0]
    with Hdf5File(ref, ref.stamp()).opened() as opened:
        names = splits_in(Hdf5Tree(opened)) if _has_named_episodes(episodes) else []
    for name in names:
        with summary.noting_faults():
            summary.splits[name] = len(hr.hdf5_episodes(found.paths, split=name))


def _has_named_episodes(episodes: hr.Indexed[hr.Episode]) -> bool:
    """Only named episodes can be in a split. In other layouts, the group `mask` holds steps."""
    with contextlib.suppress(hr.DataError):  # which has been noted already
        return any(isinstance(each.meta.get("episode"), str) for each in episodes[:1])
    return False


def describe_zarr(found: Found, summary: Summary, *, verify: bool) -> None:
    if not found.refs:
        note_size(locate(found.paths), summary)
    episodes, summary.load = load("zarr_episodes", found.paths)
    describe_episodes(episodes, summary, verify=verify)


def describe_episodes(episodes: hr.Indexed[hr.Episode], summary: Summary, *, verify: bool) -> None:
    summary.unit, summary.count = "episode", len(episodes)
    for first in note_lengths(episodes, summary, verify=verify):
        for path in first.paths:
            with summary.noting_faults():
                _add_column(first[:1], path, summary)
        survey = FieldSurvey()
        # LeRobot's stored statistics would take a hundred lines.
        survey.add({key: value for key, value in first.meta.items() if key != "stats"})
        summary.meta = survey.fields() if first.meta else []


def note_lengths(
    episodes: hr.Indexed[hr.Episode], summary: Summary, *, verify: bool
) -> list[hr.Episode]:
    """Notes the episodes' lengths, and gives the first that has steps, if any has."""
    lengths: list[int] = []
    first: list[hr.Episode] = []
    began = time.monotonic()
    with Progress("Reading episodes", len(episodes)) as progress:
        for number in range(len(episodes)):
            with summary.noting_faults():
                episode = episodes[number]
                lengths.append(len(episode))
                first = first or [episode] * bool(len(episode))
                if verify:
                    _read_whole(episode, summary)
            progress.show(number)
            is_late = time.monotonic() - began > EXAMINING_SECONDS
            if not verify and (is_late or number + 1 >= MOST_EXAMINED):
                break
    summary.examined = len(lengths)
    if lengths:
        summary.steps = {"total": sum(lengths), "shortest": min(lengths), "longest": max(lengths)}
    return first


def _read_whole(episode: hr.Episode, summary: Summary) -> None:
    for path in episode.paths:
        with summary.noting_faults():
            for steps in runs_of(episode, path):
                episode.at(steps, [path])
    with summary.noting_faults():
        _ = episode.meta


def runs_of(episode: hr.Episode, path: str) -> Iterator[Positions]:
    """All steps of a column, in runs that are small enough to hold once they are read."""
    no_steps = episode[:0][path]
    step_bytes = no_steps.dtype.itemsize * math.prod(size or 1 for size in no_steps.shape[1:])
    count = max(1, _BYTES_AT_ONCE // step_bytes)
    if isinstance(no_steps, Media):
        count = min(count, _FRAMES_AT_ONCE)
    for start in range(0, len(episode), count):
        yield np.arange(start, min(start + count, len(episode)))


def _add_column(one_step: hr.Episode, path: str, summary: Summary) -> None:
    """The field is listed even if its value cannot be read."""
    summary.fields.append(field := FieldSummary(path, "unknown", (), "cannot be read"))
    column = one_step[path]
    if isinstance(column, Media):
        field.dtype, field.shape = str(column.dtype), column.shape[1:]
        field.note = "decoded on demand"
    dtypes, field.shape = layout(value := column[0])
    field.dtype, field.sample = " or ".join(dtypes), glimpse(value)
    if isinstance(column, np.ndarray) and column.dtype == object and field.shape:
        field.shape = (None, *field.shape[1:])


def note_size(folder: FileRef, summary: Summary) -> None:
    sizes = [] if folder.remote else list(_sizes(folder.path))
    summary.files, summary.bytes = len(sizes), sum(sizes)


def _sizes(folder: str) -> Iterator[int]:
    for parent, subfolders, names in os.walk(folder):
        subfolders[:] = [name for name in subfolders if not name.startswith(".")]
        for name in names:
            with contextlib.suppress(OSError):
                yield Path(parent, name).stat().st_size
