"""Finds a prepared dataset's folder, and reads what it says of itself."""

import os
import re
from pathlib import Path
from typing import Any, NamedTuple

from headrace.formats.tfds import documents
from headrace.formats.tfds.documents import Malformed, blaming, expect, integer, member
from headrace.formats.tfds.packed import SHARD_TYPES
from headrace.formats.tfds.schema import Leaf, leaves_of
from headrace.storage import AnyOptions, FileRef, locate
from headrace.support.arguments import type_name
from headrace.support.errors import DataError

INFO, FEATURES = "dataset_info.json", "features.json"

_TEMPLATE = "{DATASET}-{SPLIT}.{FILEFORMAT}-{SHARD_X_OF_Y}"
_VERSION = re.compile(r"([0-9]+)\.([0-9]+)\.([0-9]+)")


class SplitInfo(NamedTuple):
    template: str
    shard_lengths: list[int]


class Directory:
    def __init__(self, given: object, storage_options: AnyOptions = None) -> None:
        self.folder = _version_folder(given, storage_options)
        with blaming(self.folder / INFO):
            info = documents.load(self.folder / INFO)
            self.name = member(info, "name", "")
            if not self.name:
                raise Malformed("expected the dataset's 'name', but there is none.")
            self.format = _format(info)
            self.splits = dict(map(_split, member(info, "splits", list[Any]())))
            inline = member(info, "features", dict[str, Any]())
        self.leaves = self._leaves(inline)

    def _leaves(self, inline: dict[str, Any]) -> tuple[Leaf, ...]:
        path = self.folder / FEATURES
        if path.find():
            with blaming(path):
                return leaves_of(documents.load(path))
        if not inline:
            raise DataError(
                f"{path} is missing. Download it. If TFDS 3.2 or earlier prepared {self.name}, "
                "there never was one: prepare it again, or read its shards with hr.tfrecord."
            )
        with blaming(self.folder / INFO):
            return leaves_of(inline)

    def shard_path(self, split: str, number: int) -> FileRef:
        template, lengths = self.splits[split]
        digits = max(5, len(str(len(lengths))))
        index, count = f"{number:0{digits}}", f"{len(lengths):0{digits}}"
        values = {"DATASET": self.name, "SPLIT": split, "FILEFORMAT": self.format}
        values |= {"SHARD_INDEX": index, "NUM_SHARDS": count, "SHARD_X_OF_Y": f"{index}-of-{count}"}
        name = re.sub(r"\{(\w+)\}", lambda found: values.get(found[1], found[0]), template)
        if name.startswith("/") or ".." in name.split("/") or "\0" in name:
            raise DataError(
                f"{self.folder / INFO}: expected shards inside that folder, but it names {name!r}."
            )
        return self.folder / name


def _format(info: dict[str, Any]) -> str:
    stored = member(info, "fileFormat", "") or "tfrecord"
    offered = [stored, *member(info, "alternativeFileFormats", list[Any]())]
    for name in SHARD_TYPES:
        if name in offered:
            return name
    raise Malformed(
        f"the shards are {stored!r:.40} files, but only TFRecord, ArrayRecord and Parquet ones are "
        "read. Prepare the dataset with file_format='tfrecord', or add those with "
        "`tfds convert_format`."
    )


def _split(entry: Any) -> tuple[str, SplitInfo]:
    name = member(expect(entry, dict, "a split"), "name", "")
    what = f"a shard length of split {name!r}"
    lengths = [integer(each, what, 0) for each in member(entry, "shardLengths", list[Any]())]
    if not lengths and any(documents.lookup(entry, key) for key in ("numShards", "numBytes")):
        raise Malformed(
            f"split {name!r} has no 'shardLengths', as in datasets of the earliest TFDS. "
            "Prepare it again, or read its shards with hr.tfrecord."
        )
    return name, SplitInfo(member(entry, "filepathTemplate", "") or _TEMPLATE, lengths)


def _version_folder(given: object, storage_options: AnyOptions) -> FileRef:
    """The folder itself, or the latest version in it, of the only or the default configuration."""
    if not isinstance(given, str | os.PathLike):
        raise TypeError(f"Expected the path of a dataset's folder, but got {type_name(given)}.")
    folder = locate(given, storage_options)
    if not folder.remote:
        _check_local(Path(folder.path))
    if found := _latest(folder):
        return found
    choices = {name: found for name in _subfolders(folder) if (found := _latest(folder / name))}
    default = _default_configuration(folder)
    if default in choices or len(choices) == 1:
        return choices.get(default) or choices.popitem()[1]
    if choices:
        raise ValueError(
            f"{folder} holds several datasets or configurations: {', '.join(choices)}. "
            "Give the folder of one."
        )
    unfinished = any("incomplete" in name for name in folder.entries())
    raise FileNotFoundError(
        f"{folder} is not a prepared TFDS dataset: neither it nor a version in it has {INFO}. "
        + ("Its preparation has not finished." if unfinished else "hr.tfrecord reads bare shards.")
    )


def _check_local(folder: Path) -> None:
    if not folder.exists():
        raise FileNotFoundError(
            f"There is no folder {folder}. Give the path of a prepared dataset, such as "
            "~/tensorflow_datasets/NAME. Nothing is downloaded."
        )
    if not folder.is_dir():
        raise NotADirectoryError(
            f"Expected a folder, but {folder} is a file. Give {folder.parent}."
        )


def _subfolders(folder: FileRef) -> list[str]:
    return sorted(
        name
        for name, is_folder in folder.entries().items()
        if is_folder and "incomplete" not in name
        if folder.remote or os.access((folder / name).path, os.R_OK | os.X_OK)
    )


def _latest(folder: FileRef) -> FileRef | None:
    if (folder / INFO).find():
        return folder
    versions = [
        (tuple(map(int, found.groups())), name)
        for name in _subfolders(folder)
        if (found := _VERSION.fullmatch(name)) and (folder / name / INFO).find()
    ]
    return folder / max(versions)[1] if versions else None


def _default_configuration(folder: FileRef) -> str:
    path = folder / ".config" / "metadata.json"
    with blaming(path):
        return member(documents.load(path), "defaultConfigName", "") if path.find() else ""
