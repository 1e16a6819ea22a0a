"""TFDS folders, which declare their fields, and may hold the episodes of RLDS."""

from typing import Any

import headrace as hr
from headrace.cli.inspecting.code import call_text
from headrace.cli.inspecting.finding import Found
from headrace.cli.inspecting.formats.episodes import note_lengths, note_size
from headrace.cli.inspecting.reading import check_all
from headrace.cli.inspecting.summary import FieldSummary, Summary
from headrace.cli.inspecting.values import glimpse, leaves
from headrace.episodes.rlds import step_leaves
from headrace.formats.tfds.directory import Directory
from headrace.formats.tfds.schema import Leaf
from headrace.storage import locate


def describe_tfds(found: Found, summary: Summary, *, verify: bool) -> None:
    note_size(locate(found.paths), summary)
    directory = Directory(found.paths)
    summary.details = {"name": directory.name, "shards": directory.format}
    summary.splits = {name: sum(split.shard_lengths) for name, split in directory.splits.items()}
    summary.count = sum(summary.splits.values())
    steps = step_leaves(directory)
    is_rlds = bool(steps)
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


def _declared(leaf: Leaf, in_step: bool = False) -> FieldSummary:
    dtype = "str" if leaf.dtype == "string" else leaf.dtype
    is_optional = leaf.optional and dtype != "str"  # all text is, as TFDS does not save its flag
    notes = [leaf.storage * (leaf.storage in ("image", "audio")), "optional" * is_optional]
    shape = leaf.levels[in_step:] + leaf.shape
    return FieldSummary(
        "/".join(leaf.names[in_step:]), dtype, shape, note="; ".join(filter(None, notes))
    )


def _sample_rlds(episodes: hr.Indexed[hr.Episode], split: str, summary: Summary) -> None:
    first = next(iter(note_lengths(episodes, summary, verify=False)), None)
    if summary.steps and len(summary.splits) > 1:
        summary.details["steps_of"] = split
    if first is not None:
        _add_samples(summary.fields, first[0])
        _add_samples(summary.meta, first.meta)


def _add_samples(fields: list[FieldSummary], element: Any) -> None:
    values = dict(leaves(element))
    for field in fields:
        field.sample = glimpse(values[field.path]) if field.path in values else ""
