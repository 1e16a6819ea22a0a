"""The chart: Headrace's rate over that of the best peer, a bar for each charted target."""

from collections.abc import Sequence
from pathlib import Path

from benchmarks.harness.report import number
from benchmarks.harness.results import Verdict

_INK, _BAR, _LOSS = "#222222", "#2b6cb0", "#a0aec0"


def draw_chart(verdicts: Sequence[Verdict], caption: str, path: Path) -> None:
    from matplotlib import rc_context
    from matplotlib.figure import Figure
    from matplotlib.ticker import NullLocator

    bars = sorted(verdicts, key=lambda verdict: verdict.value)
    least = min(0.8, 0.9 * min(min(bar.by_round) for bar in bars))
    most = 4 * max(max(bar.by_round) for bar in bars)
    figure = Figure(figsize=(8, 1.2 + 0.32 * len(bars)), layout="constrained")
    axes = figure.subplots()
    for place, bar in enumerate(bars):
        low, high = min(bar.by_round), max(bar.by_round)
        axes.barh(place, bar.value - 1, 0.6, left=1, color=_BAR if bar.value >= 1 else _LOSS)
        axes.plot([low, high], [place, place], color=_INK, linewidth=1)
        label = f"{number(bar.value)}\N{MULTIPLICATION SIGN} {bar.rival}"
        axes.text(1.06 * max(high, 1), place, label, va="center", color=_INK)
    axes.axvline(1, color=_INK, linewidth=0.8)
    axes.set_xscale("log")
    ticks = [tick for tick in (1, 2, 5, 10, 20, 50, 100, 1000) if tick < most]
    axes.set_xticks(ticks, map(str, ticks))
    axes.xaxis.set_minor_locator(NullLocator())
    axes.set_yticks(range(len(bars)), [bar.target.charted for bar in bars])
    axes.tick_params(left=False)
    axes.set_xlim(least, most)
    axes.set_xlabel(caption, fontsize="small")
    axes.set_title("Headrace's rate over that of the fastest peer", loc="left")
    axes.spines[["left", "top", "right"]].set_visible(False)
    # Text stays text, and the same figures give the same file.
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "headrace"}):
        figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)
