"""`write_rlds`: episodes as a split of a TFDS folder."""

from __future__ import annotations

import functools
import json
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from headrace.episodes.episode import Episode
from headrace.episodes.writing.calling import job_of, refuse_none
from headrace.episodes.writing.contents import SEAM_COLUMNS
from headrace.episodes.writing.rlds.features import as_leaf, document_of, merged
from headrace.episodes.writing.rlds.records import Record, Settings, record_of, step_leaf
from headrace.formats.records.shard_writer import ShardWriter, equal_runs, shard_name
from headrace.formats.tfds.directory import FEATURES, INFO, Directory
from headrace.formats.tfds.schema import Leaf
from headrace.formats.writing.drafts import DraftFolder, draft_for, local_path, visible_entries
from headrace.formats.writing.driver import write
from headrace.storage.atomic import locked, write_atomically
from headrace.support.arguments import whole_number

_SEAMS = [step_leaf((name,), "none", "int64", ()) for name in SEAM_COLUMNS]
_TEMPLATE = "{DATASET}-{SPLIT}.{FILEFORMAT}-{SHARD_X_OF_Y}"


def write_rlds(
    episodes: Iterable[Episode],
    dir: str | os.PathLike[str],
    *,
    split: str = "train",
    shards: int | None = None,
    jpeg_quality: int | None = None,
    workers: int | None = None,
) -> Path:
    """Writes episodes as a split of an RLDS dataset, with no TensorFlow. It returns the folder.

    Numbers are stored exactly, image files are copied, and other frames become PNG. `is_first` and
    `is_last` are made anew. Nothing appears until all is written, and after a kill the same call
    on a dataset goes on where it stopped.

    LeRobot's `observation.state` becomes `observation/state`, and its `index`, `episode_index` and
    `task_index` are dropped. `meta` is stored as in `write_lerobot`, and must have the same fields
    in every episode.

    Args:
        episodes: A finite dataset, a list, or another iterable of episodes with the same columns.
        dir: A local folder that is new or empty, or that holds other splits of the same columns.
        split: The name of the split.
        shards: The number of files. By default each has about 256 MB.
        jpeg_quality: From 1 to 100. Cameras that have no files to copy then become JPEG, which
            loses detail, but is far smaller and quicker than PNG.
        workers: How many episodes are encoded at once. The default is one for each core.

    >>> folder = hr.write_rlds(hr.lerobot("demo_lerobot"), "converted")
    >>> hr.rlds(folder)[0]["observation/state"].shape
    (9, 3)
    """
    job = job_of(episodes, workers, "write_rlds")
    target = local_path(dir, "write_rlds", "a folder")
    if not isinstance(split, str) or not re.fullmatch(r"[\w-]+", split, re.A) or split == "all":
        raise ValueError(
            f'Expected letters, digits, "_" and "-" as the name of a split, other than "all", but '
            f"got {split!r}."
        )
    if shards is not None:
        shards = whole_number(shards, "write_rlds's shards", 1)
    if jpeg_quality is not None and not 1 <= whole_number(jpeg_quality, "jpeg_quality") <= 100:
        raise ValueError(f"Expected a jpeg_quality from 1 to 100, but got {jpeg_quality}.")
    writer = _RldsWriter(target, split, shards, jpeg_quality, job.total)
    write(job.episodes, writer, job.workers, job.total)
    return target


class _RldsWriter(ShardWriter):
    name, unit = "write_rlds", "episode"

    def __init__(
        self, target: Path, split: str, shards: int | None, quality: int | None, total: int | None
    ) -> None:
        super().__init__(shards, total)
        self.target, self.draft_path, self._split = target, draft_for(target, split), split
        self._old = old = self._old_dataset()
        storage = {leaf.names: leaf.storage for leaf in old.leaves} if old else {}
        self.options = split, shards, quality
        self.encode = functools.partial(record_of, Settings(quality, storage))
        self._checked: list[Leaf] | None = None

    def _old_dataset(self) -> Directory | None:
        return Directory(self.target) if (self.target / INFO).is_file() else None

    def check_target(self) -> None:
        entries, old = visible_entries(self.target, self.name), self._old_dataset()
        if old is None and entries:
            raise FileExistsError(
                f"{self.target} already holds {entries[0]!r}, and nothing is overwritten. Choose "
                f"a new or empty folder, or to add a split, the one that has the dataset's {INFO}."
            )
        if old is not None and old.format != "tfrecord":
            raise FileExistsError(
                f"{self.target} holds {old.format} shards, which a split of TFRecord files cannot "
                "join. Choose a new folder."
            )
        if old is not None and self._split in old.splits:
            raise FileExistsError(
                f"{self.target} already has the split {self._split!r}, and nothing is overwritten. "
                "Choose another split or folder."
            )

    def admit(self, about: Record, draft: DraftFolder) -> None:
        notes = draft.journal.notes
        if self._old:
            self._fit_into(self._old, about.leaves, is_stitched=about.is_stitched)
        if about.leaves != self._checked:
            first = list(map(as_leaf, notes.get("leaves", about.leaves)))
            notes["leaves"] = merged(about.leaves, first, "episode 0", may_widen=True)
            self._checked = about.leaves
        notes["has_seams"] = notes.get("has_seams") or about.is_stitched
        notes["bytes"] = notes.get("bytes", 0) + about.nbytes

    def _fit_into(self, old: Directory, leaves: list[Leaf], *, is_stitched: bool) -> None:
        has_seams = is_stitched or set(_SEAMS) <= set(old.leaves)
        whose = f"the dataset in {self.target}"
        merged(leaves + _SEAMS * has_seams, list(old.leaves), whose, may_widen=False)

    def finish(self, draft: DraftFolder) -> None:
        refuse_none(draft, self.name)
        lengths = self._lengths(draft)
        self.arrange(draft, [draft.out / name for name in self._shard_names(lengths)], lengths)

    def _lengths(self, draft: DraftFolder) -> list[int]:
        """TFDS cannot read an empty shard."""
        if self.shards is None:
            return draft.journal.closed
        return equal_runs(draft.count, min(self.shards, draft.count))

    def _shard_names(self, lengths: list[int]) -> list[str]:
        stem = f"{self._old.name if self._old else _name_and_version(self.target)[0]}-{self._split}"
        return [shard_name(f"{stem}.tfrecord", n, len(lengths)) for n in range(len(lengths))]

    def publish(self, draft: DraftFolder) -> None:
        """Another split may have been published meanwhile, so the folder is looked at anew."""
        notes = draft.journal.notes
        leaves = list(map(as_leaf, notes["leaves"]))
        split = {
            "name": self._split,
            "filepathTemplate": _TEMPLATE,
            "shardLengths": list(map(str, self._lengths(draft))),
            "numBytes": str(notes["bytes"]),
        }
        with locked(self.target.parent):
            if not draft.out.exists():  # An earlier run was killed just after this.
                return
            if old := self._old_dataset():
                self._fit_into(old, leaves, is_stitched=notes["has_seams"])
                info = json.loads((self.target / INFO).read_bytes())
            else:
                name, version = _name_and_version(self.target)
                info = {"fileFormat": "tfrecord", "name": name, "version": version}
                _write_json(draft.out / FEATURES, document_of(leaves + _SEAMS * notes["has_seams"]))
            others = [each for each in info.get("splits", []) if each.get("name") != self._split]
            _write_json(draft.out / INFO, info | {"splits": [*others, split]})
            draft.move_to(self.target, last=INFO)


def _name_and_version(folder: Path) -> tuple[str, str]:
    """With a folder such as `data/my_robot/1.0.0`, `tfds.load` finds the dataset by its name."""
    is_version = re.fullmatch(r"[0-9]+\.[0-9]+\.[0-9]+", folder.name)
    given, version = (folder.parent.name, folder.name) if is_version else (folder.name, "1.0.0")
    words = re.findall("[a-z0-9]+", given.lower())
    starts_with_a_letter = words and words[0][0].isalpha()
    return "_".join(words if starts_with_a_letter else ["episodes", *words]), version


def _write_json(path: Path, document: Any) -> None:
    write_atomically(path, json.dumps(document, indent=2).encode())
