"""Opens the episodes at a path, in any format, for the commands that take episodes."""

import argparse
import contextlib
import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

import headrace as hr
from headrace.cli.inspecting.finding import Found, find
from headrace.cli.outcome import CommandError, Exit, message_of
from headrace.formats.tfds.directory import Directory
from headrace.support.errors import HeadraceError

_READERS = {
    "lerobot": "lerobot",
    "tfds": "rlds",
    "hdf5_episodes": "hdf5_episodes",
    "zarr_episodes": "zarr_episodes",
}
_RANGE = re.compile(r"([0-9]{1,15})|([0-9]{0,15}):([0-9]{0,15})")


class EpisodeSet(NamedTuple):
    episodes: hr.Indexed[hr.Episode]
    numbers: list[int] | range
    """The position of each in the whole dataset or split, which `--episodes` goes by."""

    reader: str
    """The name of the function that reads them, such as "rlds"."""

    split: str | None
    other_splits: list[str]
    """Those of an RLDS dataset that were left out because no split was named."""


def add_choices(add: Callable[..., object]) -> None:
    add("--split", metavar="NAME", help='only this split (default: all, but "train" of RLDS)')
    add(
        "--episodes",
        type=_ranges,
        metavar="0:10,15",
        help="only these, by position from 0; a range leaves out its end",
    )


def _ranges(text: str) -> list[tuple[int, int | None]]:
    ranges = []
    for part in text.split(","):
        if not (found := _RANGE.fullmatch(part.strip())):
            raise argparse.ArgumentTypeError(
                f"expected numbers and ranges, such as 0:10,15, but got {part!r}"
            )
        single, start, stop = found.groups()
        stop = int(single) + 1 if single else int(stop) if stop else None
        ranges.append((int(single or start or 0), stop))
    return ranges


@contextlib.contextmanager
def as_command_errors() -> Iterator[None]:
    """Ends the command with one line and the right exit code, in place of a traceback."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise CommandError(Exit.MISSING_LIBRARY, str(error)) from None
    except (
        FileNotFoundError,
        FileExistsError,
        NotADirectoryError,
        IsADirectoryError,
        ValueError,
    ) as error:
        raise CommandError(Exit.USAGE, message_of(error)) from None
    except (HeadraceError, OSError) as error:
        raise CommandError(Exit.FAILED, message_of(error)) from None


def open_episodes(
    path: str, split: str | None, ranges: list[tuple[int, int | None]] | None
) -> EpisodeSet:
    """Call it within `as_command_errors`. `split` and `ranges` come from `add_choices`."""
    found = _only_episode_set(path)
    reader, others = _READERS[found.sniffed.kind or ""], []
    if reader == "rlds" and split is None:
        names = list(Directory(found.paths).splits)
        split = "train" if "train" in names or not names else names[0]
        others = [name for name in names if name != split]
    if reader == "zarr_episodes" and split is not None:
        raise ValueError(f"{path} is Zarr, which has no splits. Choose with --episodes.")
    episodes = getattr(hr, reader)(found.paths, **({} if split is None else {"split": split}))
    if ranges is None:
        return EpisodeSet(episodes, range(len(episodes)), reader, split, others)
    numbers = _numbers(ranges, len(episodes))
    chosen = hr.concat([episodes[start:stop] for start, stop in ranges])
    return EpisodeSet(chosen, numbers, reader, split, others)


def _only_episode_set(path: str) -> Found:
    sets = [each for each in find([path])[0] if each.sniffed.kind in _READERS]
    if not sets:
        raise CommandError(
            Exit.UNKNOWN_FORMAT,
            f"Expected episodes in {path}: LeRobot, RLDS, HDF5 or Zarr. To see what it holds, run "
            "headrace inspect.",
        )
    if len(sets) > 1:
        first, second = (str(each.refs[0]) if each.refs else each.paths for each in sets[:2])
        raise ValueError(
            f"{path} holds {len(sets):,} datasets, such as {first} and {second}. Give the path of "
            "one, or for files that belong together a pattern in quotes."
        )
    return sets[0]


def _numbers(ranges: list[tuple[int, int | None]], count: int) -> list[int]:
    numbers: list[int] = []
    for start, stop in ranges:
        stop = count if stop is None else stop
        if not start < stop <= count:
            given = start if stop == start + 1 else f"{start}:{stop}"
            raise ValueError(f"Expected --episodes within 0:{count}, but got {given}.")
        numbers += range(start, stop)
    return numbers
