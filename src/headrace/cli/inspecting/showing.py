"""Summaries as lines of text."""

from headrace.cli.inspecting.summary import FieldSummary, Summary
from headrace.cli.printing import columns
from headrace.support.wording import counted, format_bytes, printable

MOST_FIELDS_SHOWN = 200

_LONGEST_PATH = 70


def in_full(summary: Summary) -> list[str]:
    lines = [summary.path, *_indented(columns(_facts(summary)))]
    is_partial = 0 < summary.examined != summary.count and not summary.steps
    basis = f", from the first {counted(summary.examined, summary.unit)}" * is_partial
    title = "Fields of a step" if summary.unit == "episode" else f"Fields{basis}"
    lines += _section(title, _fields(summary.fields, summary.unit))
    lines += _section("Fields of an episode (meta)", _fields(summary.meta, summary.unit))
    if summary.load:
        lines += ["", "Load it with", "", "import headrace as hr", *summary.load.split("\n")]
    if summary.notes:
        lines += ["", *summary.notes]
    if summary.verified:
        lines += ["", f"Read everything, and found no faults. {summary.verified}"]
    return lines + _faults(summary)


def in_brief(summaries: list[Summary]) -> list[str]:
    rows = [("format", "holds", "files", "size", "path", "")]
    for each in summaries:
        count = "" if each.count is None else counted(each.count, each.unit)
        state = counted(each.fault_count, "fault") if each.faults else "sound" * bool(each.verified)
        size = format_bytes(each.bytes)
        rows.append((each.format, count, f"{each.files:,}", size, each.path, state))
    lines = [f"{len(summaries)} datasets", *_indented(columns(rows, right=(1, 2, 3)))]
    lines += ["", "For the fields of one and how to load it, inspect its path, in quotes."]
    for each in summaries:
        lines += _faults(each, f" in {each.path}", 3)
    return lines


def _facts(summary: Summary) -> list[tuple[str, str]]:
    compression = f", compressed with {summary.compression}" if summary.compression else ""
    facts = [("format", summary.format + compression)]
    facts += [(name, str(each)) for name, each in summary.details.items() if name != "steps_of"]
    if summary.files:
        facts.append(("size", f"{format_bytes(summary.bytes)} in {counted(summary.files, 'file')}"))
    if summary.count is not None:
        facts.append((f"{summary.unit}s", f"{summary.count:,}"))
    elif summary.examined:
        facts.append((f"{summary.unit}s", f"over {summary.examined:,}; --verify counts them"))
    if summary.splits:
        facts.append(("splits", ", ".join(f"{k} ({n:,})" for k, n in summary.splits.items())))
    if steps := summary.steps:
        span = " to ".join(dict.fromkeys(f"{steps[end]:,}" for end in ("shortest", "longest")))
        among = f" in {counted(summary.examined, 'episode')}" * (summary.examined != summary.count)
        split = f" of {summary.details['steps_of']}" if "steps_of" in summary.details else ""
        facts.append(("steps", f"{steps['total']:,}{among}{split}, {span} an episode"))
    return facts


def _fields(fields: list[FieldSummary], unit: str) -> list[str]:
    rows = [
        (
            printable(each.path, _LONGEST_PATH) or f"(the {unit})",
            each.dtype,
            str(each.shape),
            each.sample,
            each.note,
        )
        for each in fields[:MOST_FIELDS_SHOWN]
    ]
    more = [f"and {len(fields) - len(rows):,} more, which --json lists"] * (len(fields) > len(rows))
    heading = "name", "dtype", "shape", "sample" * any(row[3] for row in rows), ""
    return columns([heading, *rows]) + more if rows else []


def _faults(summary: Summary, where: str = "", most: int | None = None) -> list[str]:
    shown = summary.faults[:most]
    more = [f"and {summary.fault_count - len(shown):,} more"] * (summary.fault_count > len(shown))
    return _section(counted(summary.fault_count, "fault") + where, shown + more)


def _section(title: str, lines: list[str]) -> list[str]:
    return ["", title, *_indented(lines)] if lines else []


def _indented(lines: list[str]) -> list[str]:
    return [f"  {line}" for line in lines]
