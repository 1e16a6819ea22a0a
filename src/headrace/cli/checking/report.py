"""The result, as a screenful of lines and as JSON."""

from collections.abc import Sequence
from typing import Any

from headrace.cli.checking.findings import Finding, Kind, Span, spans_of
from headrace.cli.checking.tally import MOST_OF_A_KIND, Group, Tally
from headrace.support.wording import counted

_EXAMPLES, _EXAMPLES_IN_ALL = 3, 12
_ITEMS_SHOWN = 6


def lines_of(path: str, tally: Tally, folder: str | None) -> list[str]:
    """Files are named from `folder` on."""
    episodes = sum(split.episodes for split in tally.splits.values())
    steps = sum(split.steps for split in tally.splits.values())
    names = [f"{name} {split.episodes:,}" for name, split in tally.splits.items() if name]
    of_splits = f" ({_some(names)})" * bool(names)
    lines = [f"{path}: {counted(episodes, 'episode')}{of_splits}, {counted(steps, 'step')}"]
    kinds = [kind for kind in Kind if kind in tally.groups]
    for kind in kinds:
        group = tally.groups[kind]
        shown = _examples(group.listed, min(_EXAMPLES, _EXAMPLES_IN_ALL // len(kinds)))
        lines += ["", f"{kind.severity.upper()}  {kind.title}{_episodes(group)}"]
        told = [_sentence(finding) for finding in shown]
        lines += [f"  {line.replace(f'{folder}/', '') if folder else line}" for line in told]
        if group.count > len(shown):
            lines.append(f"  ... and {group.count - len(shown):,} more, which --json lists.")
        lines.append(f"  Fix: {kind.fix}")
    damage, warnings = _counts(tally)
    verdict = f"{counted(damage, 'finding')} of damage" if damage else "No damage"
    return [*lines, "", f"{verdict}, and {counted(warnings, 'warning')}."]


def document_of(path: str, tally: Tally) -> dict[str, Any]:
    damage, warnings = _counts(tally)
    groups = {kind: tally.groups[kind] for kind in Kind if kind in tally.groups}
    return {
        "path": path,
        "damage": damage,
        "warnings": warnings,
        "counts": {kind.name.lower(): group.count for kind, group in groups.items()},
        "most_listed_of_a_kind": MOST_OF_A_KIND,
        "findings_left_out": sum(group.count - len(group.listed) for group in groups.values()),
        "findings": [finding.as_json() for group in groups.values() for finding in group.listed],
        "splits": {
            name or "all": {
                "episodes": split.episodes,
                "steps": split.steps,
                "keep": list(split.keep),
                "clips": [
                    (number, *span) for number, spans in split.keep.items() for span in spans
                ],
            }
            for name, split in tally.splits.items()
        },
    }


def _counts(tally: Tally) -> tuple[int, int]:
    damage = sum(group.count for kind, group in tally.groups.items() if kind.is_damage)
    return damage, sum(group.count for group in tally.groups.values()) - damage


def _examples(findings: list[Finding], count: int) -> list[Finding]:
    """The first of each column come before any others, so that a rare fault is not drowned."""
    firsts = {finding.column: number for number, finding in reversed(list(enumerate(findings)))}
    numbers = dict.fromkeys([*sorted(firsts.values()), *range(min(count, len(findings)))])
    return [findings[number] for number in sorted(list(numbers)[:count])]


def _episodes(group: Group) -> str:
    count = sum(map(len, group.episodes.values()))
    each = [
        f"{split} " * bool(split) + _spans(spans_of(sorted(numbers)))
        for split, numbers in group.episodes.items()
    ]
    return f", in {counted(count, 'episode')}: {'; '.join(each[:_ITEMS_SHOWN])}" * bool(count)


def _sentence(finding: Finding) -> str:
    steps, dimensions = finding.steps, list(map(str, finding.dimensions))
    is_one_step = sum(stop - start for start, stop in steps) == 1
    file = finding.file or finding.place.file
    place = [
        str(finding.place),
        steps and f"step{'s' * (not is_one_step)} {_spans(steps)}",
        (finding.column or "") + f" [{_some(dimensions)}]" * bool(dimensions),
        file and file not in finding.problem and f"in {file}",
    ]
    return ": ".join(filter(None, [", ".join(map(str, filter(None, place))), finding.problem]))


def _spans(spans: Sequence[Span]) -> str:
    """As `--episodes` and slices write them."""
    return _some([f"{start}:{stop}" if stop > start + 1 else f"{start}" for start, stop in spans])


def _some(items: list[str]) -> str:
    return ", ".join(items[:_ITEMS_SHOWN] + ["..."] * (len(items) > _ITEMS_SHOWN))
