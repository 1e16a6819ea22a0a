"""Datasets of episodes, and TFDS folders."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

import headrace as hr
from headrace.cli.inspecting.code import call_text, load
from headrace.cli.inspecting.finding import Found
from headrace.cli.inspecting.reading import EXAMINING_SECONDS, MOST_EXAMINED, check_all
from headrace.cli.inspecting.summary import Field, Summary
from headrace.cli.inspecting.values import Survey, glimpse, layout, leaves
from headrace.core.progress import Progress
from headrace.episodes.hdf5.files import File, find, is_group, names_in
from headrace.episodes.lerobot.metadata import Metadata
from headrace.episodes.media import Media
from headrace.episodes.rlds import STEPS
from headrace.formats.storage import FileRef, locate
from headrace.formats.tfds.directory import Directory
from headrace.formats.tfds.schema import Leaf

_FRAMES_AT_ONCE = 32
_PLAIN = str, int, float


def describe_lerobot(found: Found, summary: Summary, *, verify: bool) -> None:
    _measure(locate(found.paths), summary)
    episodes, summary.load = load("lerobot", found.paths)
    metadata = Metadata(locate(found.paths))
    details = {"version": metadata.version, "fps": metadata.fps, "robot": metadata.robot_type}
    summary.details = {name: value for name, value in details.items() if isinstance(value, _PLAIN)}
    describe_episodes(episodes, summary, verify=verify)


def describe_hdf5(found: Found, summary: Summary, *, verify: bool) -> None:
    episodes, summary.load = load("hdf5_episodes", found.paths)
    describe_episodes(episodes, summary, verify=verify)
    ref = found.refs[0]
    with File(ref, ref.stamp()).opened() as opened:
        has_masks = is_group(find(opened.id, "data")) and is_group(mask := find(opened.id, "mask"))
        names = names_in(mask) if has_masks else []
    for name in names:
        with summary.noting_faults():
            summary.splits[name] = len(hr.hdf5_episodes(found.paths, split=name))


def describe_tfds(found: Found, summary: Summary, *, verify: bool) -> None:
    _measure(locate(found.paths), summary)
    directory = Directory(found.paths)
    summary.details = {"name": directory.name, "shards": directory.format}
    summary.splits = {name: sum(split.shard_lengths) for name, split in directory.splits.items()}
    summary.count = sum(summary.splits.values())
    steps = [leaf for leaf in directory.leaves if leaf.names[0] == STEPS]
    is_rlds = bool(steps) and all(leaf.levels and leaf.names[1:] for leaf in steps)
    if is_rlds:
        summary.format, summary.unit = "RLDS", "episode"
        summary.meta = [_declared(leaf) for leaf in directory.leaves if leaf not in steps]
    summary.fields = [_declared(leaf, is_rlds) for leaf in (steps if is_rlds else directory.leaves)]
    readable = []
    for name in sorted(
        summary.splits, key=lambda name: (not summary.splits[name], name != "train")
    ):
        with summary.noting_faults():
            records = hr.tfds(directory.folder.address, name, decode=False)
            readable.append(name)
            if verify:  # hr.rlds would trust its index, which may be older than the damage
                check_all(records, summary, "Verifying a split")
    function = "rlds" if is_rlds else "tfds"
    split = next(iter(readable or summary.splits), "train")
    summary.load = call_text(function, found.paths, split=split)
    if readable and summary.splits[split]:
        dataset = getattr(hr, function)(found.paths, split=split)
        if is_rlds:
            _sample_rlds(dataset, split, summary)
        else:
            _add_samples(summary.fields, dataset[0])


def _declared(leaf: Leaf, in_step: bool = False) -> Field:
    dtype = "str" if leaf.dtype == "string" else leaf.dtype
    is_optional = leaf.optional and dtype != "str"  # all text is, as TFDS does not save its flag
    notes = [leaf.storage * (leaf.storage in ("image", "audio")), "optional" * is_optional]
    shape = leaf.levels[in_step:] + leaf.shape
    return Field("/".join(leaf.names[in_step:]), dtype, shape, note="; ".join(filter(None, notes)))


def _sample_rlds(episodes: hr.Indexed[hr.Episode], split: str, summary: Summary) -> None:
    first = next(iter(_measured(episodes, summary, verify=False)), None)
    if summary.steps and len(summary.splits) > 1:
        summary.details["steps_of"] = split
    if first is not None:
        _add_samples(summary.fields, first[0])
        _add_samples(summary.meta, first.meta)


def _add_samples(fields: list[Field], element: Any) -> None:
    values = dict(leaves(element))
    for field in fields:
        field.sample = glimpse(values[field.path]) if field.path in values else ""


def describe_episodes(episodes: hr.Indexed[hr.Episode], summary: Summary, *, verify: bool) -> None:
    summary.unit, summary.count = "episode", len(episodes)
    for first in _measured(episodes, summary, verify=verify):
        for path in first.paths:
            with summary.noting_faults():
                _add_column(first[:1], path, summary)
        survey = Survey()
        survey.add(first.meta)
        summary.meta = survey.fields() if first.meta else []


def _measured(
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
            if isinstance(column := episode[path], Media):
                for start in range(0, len(column), _FRAMES_AT_ONCE):
                    column[start : start + _FRAMES_AT_ONCE]
    with summary.noting_faults():
        _ = episode.meta


def _add_column(one_step: hr.Episode, path: str, summary: Summary) -> None:
    """The field is listed even if its value cannot be read."""
    summary.fields.append(field := Field(path, "unknown", (), "cannot be read"))
    column = one_step[path]
    if isinstance(column, Media):
        field.dtype, field.shape = str(column.dtype), column.shape[1:]
        field.note = "decoded on demand"
    dtypes, field.shape = layout(value := column[0])
    field.dtype, field.sample = " or ".join(dtypes), glimpse(value)
    if isinstance(column, np.ndarray) and column.dtype == object and field.shape:
        field.shape = (None, *field.shape[1:])


def _measure(folder: FileRef, summary: Summary) -> None:
    sizes = [] if folder.remote else list(_sizes(folder.path))
    summary.files, summary.bytes = len(sizes), sum(sizes)


def _sizes(folder: str) -> Iterator[int]:
    for parent, subfolders, names in os.walk(folder):
        subfolders[:] = [name for name in subfolders if not name.startswith(".")]
        for name in names:
            with contextlib.suppress(OSError):
                yield Path(parent, name).stat().st_size
