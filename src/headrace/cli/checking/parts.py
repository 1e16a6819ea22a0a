"""Opens a dataset as parts, so that a file that cannot be opened does not hide the others."""

import posixpath
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import headrace as hr
from headrace.cli.checking.faults import finding_of, noting_faults
from headrace.cli.checking.findings import Finding, Place
from headrace.cli.episode_sets import open_episodes
from headrace.cli.inspecting.finding import Found, find
from headrace.cli.inspecting.sniffing import sniff
from headrace.cli.outcome import CommandError, Exit
from headrace.episodes.rlds import step_leaves
from headrace.formats.tfds.directory import Directory
from headrace.storage import locate

Ranges = list[tuple[int, int | None]]

_OF_FILES = "hdf5_episodes", "zarr_episodes"


class Part(NamedTuple):
    """Consecutive episodes of one split."""

    split: str | None
    episodes: hr.Indexed[hr.Episode]
    first: int
    """The position of its first episode in the split."""

    folder: str
    records: hr.Indexed[Any] | None = None
    """For RLDS. `episodes` trusts an index, which may be older than damage that these reveal."""


def open_parts(path: str, split: str | None, faults: list[Finding]) -> list[Part]:
    """Call it within `as_command_errors`. What cannot be opened is added to `faults`."""
    sets: list[Found] = []
    try:
        sets = find([path])[0]
        if all(each.sniffed.kind == "unreadable" for each in sets):
            return _unreadable(sets, faults)
        sets = [each for each in sets if each.sniffed.kind in ("lerobot", "tfds", *_OF_FILES)]
        if len(sets) == 1 and sets[0].sniffed.kind == "tfds":
            return list(_of_rlds(Directory(sets[0].paths), split, faults))
        return [Part(split, open_episodes(path, split, None).episodes, 0, _folder(sets[0]))]
    except CommandError as refusal:
        # A zip has its list of members at its end, so one that is cut short is not recognised.
        if refusal.code is not Exit.UNKNOWN_FORMAT or not path.endswith(".zarr.zip"):
            raise
        with noting_faults(faults, posixpath.dirname(str(locate(path)))):
            len(hr.zarr_episodes(path))
        if not faults:
            raise
        return []
    except hr.DataError as error:
        if split is not None and _opens_whole(path):
            raise CommandError(Exit.USAGE, str(error)) from None
        if sets and len(sets[0].refs) > 1:
            return list(_file_by_file(sets[0], split, faults))
        faults.append(finding_of(error, _folder(sets[0]) if sets else path))
        return []


def _folder(found: Found) -> str:
    if found.sniffed.kind == "tfds" or found.sniffed.kind == "lerobot":
        return str(locate(found.paths))
    files = list(map(str, found.refs)) or [str(locate(found.paths))]
    return posixpath.dirname(posixpath.commonprefix(files))


def _unreadable(sets: list[Found], faults: list[Finding]) -> list[Part]:
    for found in sets:
        for ref in found.refs:
            with noting_faults(faults, _folder(found)):
                sniff(ref)
    return []


def _opens_whole(path: str) -> bool:
    """If so, it was the name of the split that was wrong, and not the data."""
    try:
        open_episodes(path, None, None)
    except hr.DataError:
        return False
    return True


def _file_by_file(found: Found, split: str | None, faults: list[Finding]) -> Iterator[Part]:
    """Episodes get the positions that they will have once the faulty files are taken away."""
    first, folder = 0, _folder(found)
    for ref in found.refs:
        with noting_faults(faults, folder):
            episodes = getattr(hr, found.sniffed.kind or "")(ref.address, split=split)
            count = len(episodes)
            yield Part(split, episodes, first, folder)
            first += count


def _of_rlds(directory: Directory, split: str | None, faults: list[Finding]) -> Iterator[Part]:
    address, folder = directory.folder.address, str(directory.folder)
    if not step_leaves(directory):
        raise CommandError(
            Exit.UNKNOWN_FORMAT,
            f"Expected episodes in {folder}, but its records have no steps. To check them, run "
            "headrace inspect --verify.",
        )

    def opened(name: str, which: str, first: int) -> Part:
        records = hr.tfds(address, which, decode=False)
        return Part(name, hr.rlds(address, which), first, folder, records)

    # Of two equal episodes the later is the copy, and that should not be the one in "train".
    for name in [split] if split else sorted(directory.splits, key=lambda name: name != "train"):
        try:
            yield opened(name, name, 0)
        except hr.DataError as error:
            if name not in directory.splits:  # It is a slice, such as "train[:10%]".
                faults.append(finding_of(error, folder))
                continue
            first = 0
            for shard, length in enumerate(directory.splits[name].shard_lengths):
                try:
                    yield opened(name, f"{name}[{shard}shard]", first)
                except hr.DataError as error:
                    fault = finding_of(error, folder)
                    problem = f"{fault.problem} It holds episodes {first}:{first + length}."
                    faults.append(fault._replace(problem=problem, place=Place(name)))
                first += length


def chosen(parts: list[Part], ranges: Ranges | None) -> list[Sequence[int]]:
    """For each part, the indices in it of the episodes to check. Ranges apply to every split."""
    counts = [len(part.episodes) for part in parts]
    if ranges is None or not parts:
        return list(map(range, counts))
    most = max(part.first + count for part, count in zip(parts, counts, strict=True))
    positions: set[int] = set()
    for start, stop in ranges:
        if not start < (stop := most if stop is None else stop) <= most:
            raise ValueError(f"Expected --episodes within 0:{most}, but got {start}:{stop}.")
        positions.update(range(start, stop))
    return [
        [index for index in range(count) if part.first + index in positions]
        for part, count in zip(parts, counts, strict=True)
    ]
