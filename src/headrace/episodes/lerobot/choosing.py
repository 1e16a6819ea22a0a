"""Chooses episodes by their numbers, which may have gaps, and by the dataset's splits."""

import re
from collections.abc import Iterable

from headrace.episodes.lerobot.metadata import Entry, Metadata
from headrace.support.arguments import type_name, whole_number
from headrace.support.errors import DataError

_RANGE = re.compile(r"\s*(\d{1,18})\s*:\s*(\d{1,18})\s*")


def splits_of(metadata: Metadata) -> dict[str, range]:
    """Each with the numbers of its episodes. One that is not written as "0:100" is left out."""
    matches = {name: _RANGE.fullmatch(str(text)) for name, text in metadata.splits.items()}
    bounds = {name: tuple(map(int, match.groups())) for name, match in matches.items() if match}
    numbers = [entry.number for entry in metadata.entries]
    # LeRobot writes a count as the end, so the bounds count episodes where the numbers have gaps.
    if numbers and max((stop for _, stop in bounds.values()), default=0) == len(numbers):
        numbers.append(numbers[-1] + 1)
        return {
            name: range(numbers[min(start, stop)], numbers[stop])
            for name, (start, stop) in bounds.items()
        }
    return {name: range(*each) for name, each in bounds.items()}


def chosen(metadata: Metadata, episodes: Iterable[int] | None, split: str | None) -> list[Entry]:
    entries, within = metadata.entries, f"{metadata.root}"
    if split is not None:
        splits = splits_of(metadata)
        if not isinstance(split, str) or split not in splits:
            raise DataError(
                f"{metadata.where} has no split {split!r} with a range of episodes such as "
                f'"0:100". Its splits are {metadata.splits or "none"}. Choose with episodes=.'
            )
        entries = [entry for entry in entries if entry.number in splits[split]]
        within = f"The split {split!r} of {within}"
    if episodes is None:
        return entries
    if isinstance(episodes, str) or not isinstance(episodes, Iterable):
        raise TypeError(
            f"Expected a list of episode numbers as episodes=, such as [0, 3], but got "
            f"{type_name(episodes)}."
        )
    by_number, found = {entry.number: entry for entry in entries}, []
    for each in episodes:
        if (number := whole_number(each, "episode number in episodes=")) not in by_number:
            ends = f", from {entries[0].number} to {entries[-1].number}" if entries else ""
            raise DataError(
                f"{within} has no episode {number}. It has {len(entries):,}{ends}. "
                "Leave that number out of episodes=."
            )
        found.append(by_number[number])
    return found
