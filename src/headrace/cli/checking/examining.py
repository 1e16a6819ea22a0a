"""What a worker does with one episode."""

import dataclasses
import hashlib
import numbers
from typing import Any, NamedTuple

import numpy as np

import headrace as hr
from headrace.cli.checking.faults import noting_faults
from headrace.cli.checking.findings import Finding, Kind, Place
from headrace.cli.checking.idling import Motion, Stillness, idle_spans, motions_of
from headrace.cli.checking.parts import Part
from headrace.cli.checking.reading import survey_column
from headrace.cli.checking.roles import Role, role_of
from headrace.cli.checking.timing import time_findings
from headrace.data.keys import Array
from headrace.episodes.media import Media

_MOST_FPS = 1e6


class Extent(NamedTuple):
    """The least and the greatest value of each dimension of a column."""

    low: Array
    high: Array
    names: object


@dataclasses.dataclass
class Examined:
    """All that is kept of an episode. It is filled in as far as the episode can be read."""

    place: Place
    length: int = 0
    findings: list[Finding] = dataclasses.field(default_factory=list)
    layouts: dict[str, str] = dataclasses.field(default_factory=dict)
    extents: dict[str, Extent] = dataclasses.field(default_factory=dict)
    digest: bytes = b""
    """It is equal for copies of one episode."""


def sample_motions(part: Part, index: int) -> dict[str, Motion]:
    with noting_faults([], part.folder), np.errstate(all="ignore"):  # `examine` meets them again.
        return motions_of(part.episodes[index])
    return {}


def examine(part: Part, index: int, stillness: dict[tuple[str, int], Stillness]) -> Examined:
    result = Examined(Place(part.split, part.first + index))
    with noting_faults(result.findings, part.folder), np.errstate(all="ignore"):
        episode, meta = part.episodes[index], {}
        result.length = len(episode)
        with noting_faults(result.findings, part.folder):
            meta = episode.meta
        if part.records is None:  # The fields of RLDS are the user's own, whatever their names.
            name = meta.get("episode", meta.get("episode_index"))
            result.place = result.place._replace(
                name=name if isinstance(name, str | int) else None,
                file=file if isinstance(file := meta.get("file"), str) else None,
            )
        if len(episode):
            _examine_steps(episode, meta, part.folder, stillness, result)
        else:
            result.findings.append(Finding(Kind.EMPTY, "Expected steps, but it has none."))
        # A record that fails here for a fault that has been noted would be reported twice.
        if part.records is not None and all(f.kind is not Kind.UNREADABLE for f in result.findings):
            part.records[index]
    result.findings = _once_each(result.findings)
    return result


def _examine_steps(
    episode: hr.Episode,
    meta: dict[str, Any],
    folder: str,
    stillness: dict[tuple[str, int], Stillness],
    result: Examined,
) -> None:
    names = meta["names"] if isinstance(meta.get("names"), dict) else {}
    rate: Any = meta.get("fps")
    fps = float(rate) if isinstance(rate, numbers.Real) and 0 < float(rate) < _MOST_FPS else None
    forms = {path: episode[:0][path] for path in episode.paths}
    result.layouts = {path: f"{f.dtype} of shape {f.shape[1:]}" for path, f in forms.items()}
    columns, digest, moves = {}, hashlib.sha256(), False
    # Cameras come last. A copy may have been encoded again, so they count only if nothing moves.
    for path in sorted(forms, key=lambda path: (isinstance(forms[path], Media), path)):
        role = role_of(path)
        survey = survey_column(episode, path, names.get(path), folder, digest_media=not moves)
        result.findings += survey.findings
        if role not in (Role.CLOCK, Role.NUMBERING):
            digest.update(survey.digest)
        if (values := survey.numbers) is None:
            continue
        if role is Role.CLOCK:
            result.findings += time_findings(path, values, fps)
        elif role not in (Role.NUMBERING, Role.LABEL):
            low, high = np.asarray(np.fmin.reduce(values)), np.asarray(np.fmax.reduce(values))
            result.extents[path] = Extent(low, high, names.get(path))
            columns[path] = values
            moves |= values.dtype.kind == "f" and bool((low < high).any())
    result.digest = digest.digest()
    if idle := idle_spans(columns, stillness, fps):
        count = sum(stop - start for start, stop in idle)
        problem = f"Nothing moves in {count:,} of its {len(episode):,} steps."
        result.findings.append(Finding(Kind.IDLE, problem, steps=idle))


def _once_each(findings: list[Finding]) -> list[Finding]:
    """A fault that several columns run into is their file's, and is told once."""
    kept: dict[object, Finding] = {}
    for number, each in enumerate(findings):
        key = each.problem if each.kind in (Kind.MISSING, Kind.UNREADABLE) and each.file else number
        kept[key] = kept[key]._replace(column=None, steps=()) if key in kept else each
    return list(kept.values())
