"""A loader's report as one HTML page, which has no script and fetches nothing."""

import time
from html import escape
from importlib import resources

from headrace.diagnosis.observer import Observation
from headrace.diagnosis.plot import plot_of
from headrace.diagnosis.stats import StageStats, Stats
from headrace.diagnosis.timeline import timeline_of
from headrace.support.wording import format_bytes, format_seconds, printable

_HEADLINES = {
    "consumer": "The pipeline keeps up",
    "producer": "The pipeline is too slow",
    "bursts": "The pipeline delivers in bursts",
    "unknown": "Too early to tell",
}
_HEADINGS = "Stage", "In", "Out", "Each", "Own time", "Share", ""
_LONGEST_NAME = 200


def page_of(observation: Observation) -> str:
    stats = observation.stats()
    style = resources.files(__package__).joinpath("page.css").read_text("utf-8")
    return f"""<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>Headrace report: {_HEADLINES[stats.slow_side].lower()}</title>
<style>{style}</style>
</head>
<body>
<main>
<header><b>Headrace loader report</b><span>{time.strftime("%Y-%m-%d %H:%M:%S %Z")}</span></header>
{_verdict(stats)}
{_figures(stats, observation)}
{_stages(stats)}
{_over_time(stats, observation)}
</main>
</body>
</html>
"""


def _verdict(stats: Stats) -> str:
    advice = "".join(f"<li>{escape(each)}</li>" for each in stats.advice)
    errors = "".join(f"<p>Skipped {escape(str(each))}</p>" for each in stats.skipped_errors)
    return (
        f'<section id="verdict" class="{stats.slow_side}"><h1>{_HEADLINES[stats.slow_side]}</h1>'
        f"<p>{escape(stats.verdict)}</p>{advice and f'<h2>What to do</h2><ul>{advice}</ul>'}"
        f"{errors}</section>"
    )


def _figures(stats: Stats, observation: Observation) -> str:
    taken, seconds = observation.taken_in_all, observation.consumption.seconds
    waited = f"{format_seconds(stats.wait_seconds)} in all, with start-up"
    pace = f"in {format_seconds(seconds)}" if taken else "so far"
    pace += f"; {stats.skipped:,} skipped" * bool(stats.skipped)
    bound = f"{format_bytes(stats.buffered_bytes)} of {format_bytes(stats.memory_limit)}"
    bound += "" if stats.size_limit is None else f"; size {stats.size_limit:,}"
    bound += "" if stats.depth is None else f"; chosen depth about {stats.depth:,}"
    chosen = observation.settings.workers
    workers = f"in {observation.mode} mode" + ", chosen by the loader" * (chosen is None)
    figures = (
        ("Waiting, once under way", f"{stats.wait_share:.1%}", waited if taken else "so far"),
        ("Elements taken", f"{taken:,}", pace),
        ("Elements in the buffer", f"{stats.buffered_elements:,}", bound),
        ("Workers", str(stats.workers), "the caller does the work" if chosen == 0 else workers),
    )
    tiles = "".join(
        f"<div><dt>{title}</dt><dd><b>{value}</b><small>{escape(detail)}</small></dd></div>"
        for title, value, detail in figures
    )
    return f'<dl class="figures">{tiles}</dl>'


def _stages(stats: Stats) -> str:
    headings = "".join(f"<th>{heading}</th>" for heading in _HEADINGS)
    rows = "".join(_stage_row(stage, stage is stats.bottleneck) for stage in stats.stages)
    return (
        f'<section id="stages"><h2>Stages</h2><div class="scroll"><table><thead><tr>{headings}</tr>'
        f'</thead><tbody>{rows}</tbody></table></div><p class="note">Own time leaves out the '
        "stages before, and is summed over all workers and epochs.</p></section>"
    )


def _stage_row(stage: StageStats, is_bottleneck: bool) -> str:
    name = f"<code>{escape(printable(stage.name, _LONGEST_NAME))}</code>"
    count = max(stage.elements_in, stage.elements_out)
    cells = (
        name + "<mark>bottleneck</mark>" * is_bottleneck,
        f"{stage.elements_in:,}" if stage.elements_in else "",
        f"{stage.elements_out:,}",
        _brief(stage.seconds / count) if count else "",
        f"{stage.seconds:,.3f} s",
        f"{stage.share:.0%}",
        f'<div class="bar"><div style="width:{stage.share:.1%}"></div></div>',
    )
    opening = '<tr class="bottleneck">' if is_bottleneck else "<tr>"
    return opening + "".join(f"<td>{cell}</td>" for cell in cells) + "</tr>"


def _brief(seconds: float) -> str:
    return format_seconds(seconds) if seconds >= 1e-6 else f"{seconds * 1e9:.0f} ns"


def _over_time(stats: Stats, observation: Observation) -> str:
    timeline = timeline_of(observation)
    plot = plot_of(timeline) if timeline.seconds > 0 else "<p>Nothing has happened yet.</p>"
    return (
        f'<section id="time"><h2>Over time</h2><div class="scroll">{plot}</div>'
        f'<p class="note">{escape(stats.buffer_state)}</p></section>'
    )
