"""A reader's error as a finding. It gives its place only in words, so those are taken apart."""

import contextlib
import os
import re
from collections.abc import Iterator

from headrace.cli.checking.findings import Finding, Kind
from headrace.cli.outcome import message_of

# As `error_in` and `located` write it.
_PLACE = re.compile(
    r"(?:In (?P<where>.*?)|.*?, split '.*?')(?:, (?:episode|record) (?:[0-9]+|'.*?'))?"
    r"(?:, step (?P<step>[0-9]+))?(?:, field (?:'.*?'|\".*?\"))?: "
)


@contextlib.contextmanager
def noting_faults(found: list[Finding], folder: str, column: str | None = None) -> Iterator[None]:
    """Damaged bytes can make a library raise anything, and none of it may end the check."""
    try:
        yield
    except ModuleNotFoundError:
        raise
    except Exception as error:
        found.append(finding_of(error, folder, column))


def finding_of(error: Exception, folder: str, column: str | None = None) -> Finding:
    """`folder` holds the dataset's files."""
    problem, steps = message_of(error), []
    files = re.findall(rf"{re.escape(folder.rstrip('/'))}/[^\s,']*[^\s,.:;']", problem)
    if place := _PLACE.match(problem):
        problem = problem[place.end() :]
        steps = [int(place["step"])] if place["step"] else []
        if place["where"] and place["where"].startswith(f"{folder}/"):
            files = [place["where"]]  # It is whole here, even if its name has spaces.
    file = files[0] if files else None
    is_missing = file and "://" not in file and not os.path.exists(file)  # noqa: PTH110
    kind = Kind.MISSING if is_missing else Kind.UNREADABLE
    return Finding(kind, problem, column, tuple((step, step + 1) for step in steps), file=file)
