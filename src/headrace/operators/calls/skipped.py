"""Tells of the first errors that `skip_errors` drops, so that a bug cannot pass for bad data."""

import contextlib
import logging
import re

from headrace.data.blocks import Failure
from headrace.graph.context.tally import SkippedError, Tally
from headrace.support.wording import printable

LONGEST_MESSAGE = 300

_ORIGIN = re.compile(r"Raised in stage (.*?)(?:, on element (\d+) of its source)?\.", re.DOTALL)

# requests quotes a URL's path and query without its scheme and host.
_BARE_QUERY = re.compile(r"\?[^\s=?]+=\S*")


def report_skipped(failure: Failure, tally: Tally) -> None:
    if not tally.wants_error(kind := failure.kind.__name__):
        return
    notes = map(str, getattr(failure.error, "__notes__", ()))
    origins = [found for note in notes if (found := _ORIGIN.fullmatch(note))]
    stage, element = origins[-1].groups() if origins else (None, None)
    skipped = SkippedError(
        printable(kind),
        _message(failure.error),
        stage and printable(stage),
        None if element is None else int(element),
    )
    tally.add_error(skipped)
    logging.getLogger("headrace").warning("skip_errors dropped %s", str(skipped))


def _message(error: BaseException) -> str:
    # It brings all of storage, which is slow to import.
    from headrace.storage.network.credentials import without_secrets

    text = ""
    with contextlib.suppress(Exception):
        text = str(error)
        # urllib's message, unlike those of the other clients, does not say what was asked for.
        if isinstance(url := getattr(error, "url", None), str) and url not in text:
            text += f", for {url}"
    return printable(_BARE_QUERY.sub("", without_secrets(text)), LONGEST_MESSAGE)
