"""A page for a set of episodes: it lists the first ones, and plays as many of those as fit."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from headrace.api.dataset import Indexed
from headrace.episodes.episode import Episode
from headrace.episodes.tasks import tasks_of
from headrace.episodes.viewing.cameras import Camera, is_camera
from headrace.episodes.viewing.page import FRAME_BYTES, PAGE_BYTES, page_of
from headrace.episodes.viewing.recording import columns_of, record
from headrace.episodes.viewing.tracks import UNREADABLE, message_of, shown
from headrace.support.progress import Progress
from headrace.support.wording import counted, format_bytes

MOST_LISTED = 200
_THUMBNAIL_SIDE = 96

# A few episodes that play well are of more use than many with a handful of frames each.
_MOST_SHARES = 8

# A row's thumbnail of noise and its longest text come to less.
_ROW_BYTES = 16_000


class Listing(NamedTuple):
    page: bytes
    listed: list[int]
    played: list[int]
    thinned: list[int]
    unreadable: list[int]
    """Those with a message in place of some frame or column."""

    notes: list[str]


def listing_of(
    title: str, numbers: Sequence[int], episodes: Indexed[Episode], notes: list[str]
) -> Listing:
    """`numbers` has the position of each episode in its whole dataset, which names it."""
    listed = list(numbers[:MOST_LISTED])
    whole = left = PAGE_BYTES - FRAME_BYTES - len(listed) * _ROW_BYTES
    least_share = whole // _MOST_SHARES
    rows: list[dict[str, Any]] = []
    recordings: dict[int, bytes] = {}
    thinned, unreadable = [], []
    with Progress("Making the page", len(listed)) as progress:

        def on_progress(share: float) -> None:
            progress.show(len(rows) + share, f"{len(rows):,} of {len(listed):,} episodes")

        for place, number in enumerate(listed):
            on_progress(0)
            try:
                episode = episodes[place]
                row = _row(episode)
            except UNREADABLE as error:
                rows.append({"number": number, "error": message_of(error)})
                unreadable.append(number)
                continue
            if left >= least_share:
                share = max(least_share, left // (len(listed) - place))
                recording = record(episode, share, on_progress)
                left -= recording.cost
                if left >= 0:  # Thousands of long names can outgrow any budget.
                    recordings[place] = recording.json
                thinned += [number] * recording.is_thinned
                unreadable += [number] * recording.has_errors
                row["hasErrors"] = recording.has_errors
            rows.append({"number": number, **row})
    played = [listed[place] for place in recordings]
    unplayed = [
        row["number"] for n, row in enumerate(rows) if n not in recordings and "length" in row
    ]
    notes = [*_parts_left_out(numbers, len(played), unplayed), *map(shown, notes)]
    index = {"rows": rows, "notes": notes, "summary": counted(len(numbers), "episode")}
    page = page_of(shown(title), index, recordings)
    return Listing(page, listed, played, thinned, unreadable, notes)


def _row(episode: Episode) -> dict[str, Any]:
    row: dict[str, Any] = {"length": len(episode)}
    try:
        tasks = tasks_of(episode)
        row["task"] = shown(tasks[0]) if tasks else None
    except UNREADABLE:
        row["task"] = "The task cannot be read."
    cameras = (Camera(*each) for each in columns_of(episode).items() if is_camera(*each))
    row["thumbnail"] = next(
        filter(None, (each.thumbnail(_THUMBNAIL_SIDE) for each in cameras)), None
    )
    return row


def _parts_left_out(numbers: Sequence[int], played: int, unplayed: list[int]) -> list[str]:
    notes = []
    if rest := numbers[MOST_LISTED : 2 * MOST_LISTED]:
        notes.append(
            f"The page lists the first {MOST_LISTED} of {len(numbers):,} episodes. For the next, "
            f"run headrace view with --episodes {_first_range(rest)}."
        )
    if unplayed:
        notes.append(
            f"It plays the first {played:,}, to stay quick and within {format_bytes(PAGE_BYTES)}. "
            f"To play others, name them, as in --episodes {_first_range(unplayed[:played])}."
        )
    return notes


def _first_range(numbers: Sequence[int]) -> str:
    count = next((n for n, each in enumerate(numbers) if each != numbers[0] + n), len(numbers))
    return f"{numbers[0]}:{numbers[0] + count}"
