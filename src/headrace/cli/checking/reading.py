"""Reads one column of an episode to its end, and notes what cannot be read or is not finite."""

import hashlib
import re
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

import headrace as hr
from headrace.cli.checking.faults import noting_faults
from headrace.cli.checking.findings import Finding, Kind, dimensions_of, spans_of
from headrace.cli.inspecting.formats.episodes import runs_of
from headrace.data.keys import Array, Positions
from headrace.episodes.lerobot.columns import ParquetImages
from headrace.episodes.lerobot.video import Video
from headrace.episodes.media import Media
from headrace.formats.media.video import frame_times
from headrace.support.wording import counted

MOST_DIMENSIONS = 256
"""A wider column is something like a picture, whose single dimensions mean nothing."""


class ColumnSurvey(NamedTuple):
    findings: list[Finding]
    digest: bytes
    numbers: Array | None
    """All values, if they are numbers in few dimensions, and could be read."""


def survey_column(
    episode: hr.Episode, path: str, names: object, folder: str, *, digest_media: bool
) -> ColumnSurvey:
    no_steps = episode[:0][path]
    is_media = isinstance(no_steps, Media)
    faults: list[Finding] = []
    digest, kept, bad_steps, bad_dimensions = hashlib.sha256(), [], [], np.zeros((), bool)
    for steps, values in _sound_runs(episode, path, folder, faults):
        if digest_media or not is_media:
            digest.update(_bytes_of(values))
        if not is_media and values.dtype.kind in "iuf" and values[0].size <= MOST_DIMENSIONS:
            kept.append(values)
        if (bad := _not_finite(values)) is not None and bad.any():
            bad_steps += steps[bad.reshape(len(steps), -1).any(axis=1)].tolist()
            bad_dimensions = bad_dimensions | (not is_media and bad.any(axis=0))
    findings = _joined(faults)
    stored = episode[path]._column if is_media else None
    if isinstance(stored, Video):
        findings = _frame_count(stored, path, is_readable=not faults) or findings
    elif isinstance(stored, ParquetImages):  # Its errors name only the dataset.
        findings = [each._replace(file=each.file or str(stored._rows.path)) for each in findings]
    if bad_steps:
        problem = f"Expected finite numbers, but got others in {counted(len(bad_steps), 'step')}."
        dimensions = dimensions_of(np.asarray(bad_dimensions), names)
        findings.append(Finding(Kind.NOT_FINITE, problem, path, spans_of(bad_steps), dimensions))
    numbers = np.concatenate(kept) if kept and not faults else None
    return ColumnSurvey(findings, digest.digest(), numbers)


def _sound_runs(
    episode: hr.Episode, path: str, folder: str, faults: list[Finding]
) -> Iterator[tuple[Positions, Array]]:
    """An error names only the first bad frame of a run, so such a run is read frame by frame."""

    def read(steps: Positions, faults: list[Finding]) -> list[tuple[Positions, Array]]:
        with noting_faults(faults, folder, path):
            return [(steps, episode.at(steps, [path])[0][path])]
        return []

    is_media = isinstance(episode[:0][path], Media)
    for steps in runs_of(episode, path):
        yield from (whole := read(steps, [] if is_media else faults))
        for step in steps.tolist() if is_media and not whole else ():
            yield from (frame := read(np.array([step]), faults))
            if not frame:
                faults[-1] = faults[-1]._replace(steps=((step, step + 1),))


def _joined(faults: list[Finding]) -> list[Finding]:
    """Faults that differ only in their numbers are one, with the steps of all."""
    alike: dict[str, list[Finding]] = {}
    for fault in faults:
        alike.setdefault(re.sub("[0-9]+", "", fault.problem), []).append(fault)
    return [
        some[0]._replace(steps=spans_of(sorted({start for f in some for start, _ in f.steps})))
        for some in alike.values()
    ]


def _frame_count(video: Video, path: str, *, is_readable: bool) -> list[Finding]:
    """The reader puts up with another count if the timestamps fit, but those are often made up."""
    try:
        frames = len(video._frames(frame_times(video._clip.path)))
    except hr.DataError:  # Reading has met it already.
        return []
    if frames == len(video):
        return []
    kind = Kind.SPARE_FRAME if frames == len(video) + 1 and is_readable else Kind.FRAME_COUNT
    problem = f"Expected a frame for each of {counted(len(video), 'row')}, but got {frames:,}."
    return [Finding(kind, problem, path, file=str(video._clip.path))]


def _not_finite(values: Array) -> Array | None:
    """A mask of the values, or for ragged ones of the steps. None if there can be none."""
    if values.dtype.kind in "fc":
        return ~np.isfinite(values)
    if values.dtype != object:
        return None
    return np.fromiter(map(_holds_not_finite, values), bool, len(values))


def _holds_not_finite(value: object) -> bool:
    if isinstance(value, list) or (isinstance(value, np.ndarray) and value.dtype == object):
        return any(map(_holds_not_finite, value))
    if isinstance(value, float | np.floating | np.ndarray):
        return np.asarray(value).dtype.kind in "fc" and not np.isfinite(value).all()
    return False


def _bytes_of(value: object) -> bytes:
    if isinstance(value, np.ndarray) and value.dtype != object:
        return value.tobytes()
    if isinstance(value, list | np.ndarray):
        return b"[%b]" % b",".join(map(_bytes_of, value))
    return ascii(value).encode()
