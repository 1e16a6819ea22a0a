"""What `Loader.stats()` returns."""

from __future__ import annotations

import dataclasses
import html
import textwrap
from typing import Literal

from headrace.graph.context.tally import SkippedError
from headrace.support.wording import format_bytes, printable

SlowSide = Literal["consumer", "producer", "bursts", "epochs", "unknown"]

_WIDTH = 100
_LONGEST_NAME = 50


@dataclasses.dataclass(frozen=True, kw_only=True)
class StageStats:
    """One stage, over all workers and epochs.

    >>> with hr.range(10).batch(5).prefetch(workers=0) as loader:
    ...     batches = list(loader)
    >>> stage = loader.stats().stages[-1]
    >>> stage.name, stage.elements_in, stage.elements_out
    ('batch', 10, 2)
    """

    name: str
    elements_in: int
    elements_out: int
    seconds: float
    """Its own, without its inputs'. Calls that overlap add up. Waits for a `rate` do not count."""

    share: float
    """Of all stages' seconds."""


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class Stats:
    """A loader at one moment. It prints as a table and a verdict.

    >>> with hr.source(["1", "x", "3"]).map(int).skip_errors(1).prefetch(workers=0) as loader:
    ...     numbers = list(loader)
    >>> stats = loader.stats()
    >>> stats.taken_elements, stats.skipped
    (2, 1)
    """

    stages: tuple[StageStats, ...]
    """Sources first."""

    bottleneck: StageStats | None
    """The stage that holds the consumer up, if any does."""

    slow_side: SlowSide
    """It is "consumer", "producer", "bursts", "epochs" or "unknown". If a `rate` or a server's
    `Retry-After` sets the pace, it is "producer", with no `bottleneck`."""

    verdict: str
    advice: tuple[str, ...]

    buffered_elements: int
    """Finished and not yet taken."""

    buffered_bytes: int
    size_limit: int | None
    memory_limit: int
    depth: int | None
    """About how many elements the loader has chosen to keep ahead, if it was left to choose."""

    buffer_state: str
    """Whether the buffer is filling, and if not, why not."""

    taken_elements: int
    """In this epoch."""

    wait_seconds: float
    """How long the consumer has waited for elements, over all epochs."""

    wait_share: float
    """Of the consumer's time, leaving out the workers' start-up and passes that are made once."""

    skipped: int
    """Failed elements that `skip_errors` has dropped, over all epochs."""

    skipped_errors: tuple[SkippedError, ...] = ()
    """The first of those, each with its `type`, `message`, `stage` and `element`."""

    lag: int | None = None
    """Of `hr.actors`: by how many versions the weights that made the latest element were behind
    when it arrived. For a batch, that of its last element. It is None after `mix` or `repeat`."""

    workers: int
    worker_pids: tuple[int, ...]
    """Empty unless the workers are processes."""

    def as_dict(self) -> dict[str, int | float | str]:
        """Flat, for a logger. All are numbers except `bottleneck`, `slow_side` and `verdict`.

        >>> with hr.range(10).batch(5).prefetch(workers=0) as loader:
        ...     batches = list(loader)
        >>> loader.stats().as_dict()["stages/1_batch/elements_out"]
        2
        """
        flat: dict[str, int | float | str] = {
            name: value for name, value in vars(self).items() if isinstance(value, int | float)
        }
        for number, stage in enumerate(self.stages):
            for name in ("elements_in", "elements_out", "seconds", "share"):
                flat[f"stages/{number}_{printable(stage.name)}/{name}"] = getattr(stage, name)
        bottleneck = printable(self.bottleneck.name) if self.bottleneck else ""
        return flat | {
            "bottleneck": bottleneck,
            "slow_side": self.slow_side,
            "verdict": self.verdict,
        }

    def __str__(self) -> str:
        cells = [_HEADINGS, *self._stage_cells()]
        widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
        lines = [
            "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]).rstrip()
            for row in cells
        ]
        lines += ["", *(f"{name:<19}{value}" for name, value in self._totals().items())]
        lines += [f"Skipped {error}" for error in self.skipped_errors]
        lines += [self.buffer_state, "", *textwrap.wrap(self.verdict, _WIDTH)]
        for advice in self.advice:
            lines += textwrap.wrap(advice, _WIDTH, initial_indent="- ", subsequent_indent="  ")
        return "\n".join(lines)

    __repr__ = __str__

    def _repr_html_(self) -> str:
        def row(tag: str, cells: tuple[str, ...]) -> str:
            first, *others = map(html.escape, cells)
            rest = "".join(f"<{tag}>{cell}</{tag}>" for cell in others)
            return f'<tr><{tag} style="text-align:left">{first}</{tag}>{rest}</tr>'

        stages = "".join(row("td", cells) for cells in self._stage_cells())
        totals = "".join(row("td", pair) for pair in self._totals().items())
        errors = "".join(f"<p>Skipped {html.escape(str(e))}</p>" for e in self.skipped_errors)
        advice = "".join(f"<li>{html.escape(each)}</li>" for each in self.advice)
        # These classes keep Jupyter from reading dollar signs in a name as mathematics.
        return (
            f'<div class="tex2jax_ignore mathjax_ignore"><table>{row("th", _HEADINGS)}{stages}'
            f"</table><table>{totals}</table>{errors}<p>{html.escape(self.buffer_state)}</p>"
            f"<p><b>{html.escape(self.verdict)}</b></p><ul>{advice}</ul></div>"
        )

    def _stage_cells(self) -> list[tuple[str, ...]]:
        return [
            (
                printable(stage.name, _LONGEST_NAME),
                f"{stage.elements_in:,}" if stage.elements_in else "",
                f"{stage.elements_out:,}",
                f"{stage.seconds:.3f}",
                f"{stage.share:.0%}",
                "<- bottleneck" if stage is self.bottleneck else "",
            )
            for stage in self.stages
        ]

    def _totals(self) -> dict[str, str]:
        size = "" if self.size_limit is None else f" of at most {self.size_limit:,}"
        size += "" if self.depth is None else f" of a chosen depth of about {self.depth:,}"
        memory = f"{format_bytes(self.buffered_bytes)} of at most {format_bytes(self.memory_limit)}"
        return {
            "buffered elements": f"{self.buffered_elements:,}{size}",
            "buffered bytes": memory,
            "taken this epoch": f"{self.taken_elements:,}",
            "waited": f"{self.wait_seconds:.3f} s, {self.wait_share:.1%} after start-up",
            "skipped": f"{self.skipped:,}",
            **({} if self.lag is None else {"lag": f"{self.lag:,} versions of the policy"}),
            "workers": str(self.workers),
        }


_HEADINGS = "stage", "in", "out", "seconds", "share", ""
