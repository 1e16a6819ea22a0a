"""`headrace view`: writes a page that lists the episodes at a path, and plays them."""

import argparse
from collections.abc import Callable

from headrace.cli.episode_sets import add_choices, as_command_errors, open_episodes
from headrace.cli.outcome import Exit, Outcome
from headrace.diagnosis.saving import checked_target
from headrace.storage.atomic import write_atomically
from headrace.support.wording import counted, format_bytes

_DEFAULT_OUTPUT = "episodes.html"


def add_arguments(add: Callable[..., object]) -> None:
    add("path", metavar="PATH", help="LeRobot, RLDS, HDF5 or Zarr: a file, a folder or a URL")
    add(
        "-o",
        "--output",
        default=_DEFAULT_OUTPUT,
        metavar="FILE",
        help="write the page there (default: %(default)s)",
    )
    add_choices(add)


def run(options: argparse.Namespace) -> Outcome:
    # It loads Pillow, which the other commands may not need.
    from headrace.episodes.viewing.listing import listing_of

    with as_command_errors():
        found = open_episodes(options.path, options.split, options.episodes)
        target = checked_target(options.output, _DEFAULT_OUTPUT)
        if target.suffix.lower() not in (".html", ".htm"):  # A slip must not overwrite the data.
            raise ValueError(f"Expected --output to end in .html, but got {target}.")
        title = options.path + ("" if found.split is None else f", split {found.split}")
        others = ", ".join(found.other_splits)
        notes = [f"Other splits, which --split chooses: {others}."] if others else []
        listing = listing_of(title, found.numbers, found.episodes, notes)
        write_atomically(target, listing.page)
    lines = [
        f"Wrote {target} ({format_bytes(len(listing.page))}), which plays "
        f"{len(listing.played):,} of {counted(len(found.numbers), 'episode')}.",
        *listing.notes,
    ]
    if listing.thinned:
        lines.append(
            f"Some steps are left out of {counted(len(listing.thinned), 'episode')}. The fewer "
            "that --episodes names, the more each keeps."
        )
    if listing.unreadable:
        lines.append(
            f"Part or all of {counted(len(listing.unreadable), 'episode')} cannot be read. The "
            "page says why, and headrace check lists all damage."
        )
    document = {
        "output": str(target),
        "bytes": len(listing.page),
        "episodes": len(found.numbers),
        "listed": listing.listed,
        "played": listing.played,
        "thinned": listing.thinned,
        "unreadable": listing.unreadable,
    }
    return Outcome(Exit.OK, lines, document)
