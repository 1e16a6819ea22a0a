"""Gathers the findings of all episodes, and adds those that only a comparison can tell."""

import dataclasses
from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from headrace.cli.checking.examining import Examined, Extent
from headrace.cli.checking.findings import MOST_PLACES, Finding, Kind, Place, Span, dimensions_of
from headrace.cli.checking.roles import Role, role_of
from headrace.support.wording import counted

MOST_OF_A_KIND = 10_000

Layouts = tuple[tuple[str, str], ...]


@dataclasses.dataclass
class Group:
    """The findings of one kind. Those beyond `MOST_OF_A_KIND` are only counted."""

    count: int = 0
    listed: list[Finding] = dataclasses.field(default_factory=list)
    episodes: dict[str | None, set[int]] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass
class Split:
    episodes: int = 0
    steps: int = 0
    keep: dict[int, list[Span]] = dataclasses.field(default_factory=dict)
    """The episodes that are not damaged, empty or copies, each with the steps that are not idle."""


class Tally:
    def __init__(self) -> None:
        self.groups: dict[Kind, Group] = defaultdict(Group)
        self.splits: dict[str | None, Split] = defaultdict(Split)
        self._originals: dict[bytes, Place] = {}
        self._by_layouts: dict[Layouts, list[Place]] = defaultdict(list)
        self._extents: dict[tuple[str, tuple[int, ...]], Extent] = {}
        self._changing: set[str] = set()
        """The columns that change within some episode."""

    def note(self, finding: Finding) -> None:
        group, (split, episode, *_) = self.groups[finding.kind], finding.place
        group.count += 1
        if len(group.listed) < MOST_OF_A_KIND:
            group.listed.append(finding._replace(steps=finding.steps[:MOST_PLACES]))
        if episode is not None:
            group.episodes.setdefault(split, set()).add(episode)
            if finding.kind.is_damage or finding.kind in (Kind.EMPTY, Kind.DUPLICATE):
                self.splits[split].keep.pop(episode, None)

    def add(self, result: Examined) -> None:
        place, split = result.place, self.splits[result.place.split]
        split.episodes += 1
        split.steps += result.length
        idle = [end for f in result.findings if f.kind is Kind.IDLE for s in f.steps for end in s]
        ends = [0, *idle, result.length]
        moving = [span for span in zip(ends[::2], ends[1::2], strict=True) if span[0] < span[1]]
        split.keep[place.episode or 0] = moving
        for finding in result.findings:
            self.note(finding._replace(place=place))
        is_sound = place.episode in split.keep
        if is_sound and (original := self._originals.setdefault(result.digest, place)) != place:
            self.note(Finding(Kind.DUPLICATE, f"It is a copy of {original}.", place=place))
        if result.layouts:
            self._by_layouts[tuple(sorted(result.layouts.items()))].append(place)
        for path, (low, high, names) in result.extents.items():
            if (low < high).any():
                self._changing.add(path)
            if (known := self._extents.get((path, low.shape))) is not None:
                low, high = np.fmin(low, known.low), np.fmax(high, known.high)
            self._extents[path, low.shape] = Extent(low, high, names)

    def finish(self) -> None:
        for finding in (*self._unlike_columns(), *self._constant_dimensions()):
            self.note(finding)
        if not self.splits and not self.groups:
            self.note(Finding(Kind.EMPTY, "Expected episodes, but the dataset has none."))

    def _unlike_columns(self) -> Iterator[Finding]:
        usual = dict(max(self._by_layouts, key=lambda key: len(self._by_layouts[key]), default=()))
        for layouts, places in self._by_layouts.items():
            own = dict(layouts)
            for path in (path for path in usual | own if usual.get(path) != own.get(path)):
                expected, got = (each.get(path, "no such column") for each in (usual, own))
                problem = f"Expected {expected}, as in other episodes, but got {got}."
                yield from (Finding(Kind.UNLIKE_COLUMNS, problem, path, place=p) for p in places)

    def _constant_dimensions(self) -> Iterator[Finding]:
        steps = sum(split.steps for split in self.splits.values())
        for (path, _), (low, high, names) in self._extents.items():
            # Any other column that no episode changes describes the set-up, as a calibration does.
            is_signal = path in self._changing or role_of(path) in (Role.ACTION, Role.STATE)
            if steps > 1 and is_signal and (constant := np.asarray(low == high)).any():
                values = np.unique(np.asarray(low)[constant])
                value = f"is {values[0]:.6g}" if len(values) == 1 else "never changes"
                subject = f"Each of {constant.sum()} dimensions" if constant.sum() > 1 else "It"
                problem = f"{subject} {value} in all {counted(steps, 'step')}."
                yield Finding(Kind.CONSTANT, problem, path, (), dimensions_of(constant, names))
