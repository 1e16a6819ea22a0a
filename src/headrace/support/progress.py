"""A progress bar that appears only on a terminal, and only once the wait has become long."""

import sys
import time
from typing import Any, Self

QUIET_SECONDS = 0.5
REDRAW_SECONDS = 0.1


class Progress:
    def __init__(self, title: str, total: float | None) -> None:
        self._title = title
        self._total = total
        self._next_draw = time.monotonic() + QUIET_SECONDS
        self._bar: Any = None
        self.visible = sys.stderr is not None and not sys.stderr.closed and sys.stderr.isatty()

    @property
    def is_due(self) -> bool:
        return self.visible and time.monotonic() >= self._next_draw

    def show(self, done: float, detail: str | None = None, total: float | None = None) -> None:
        if not self.is_due:
            return
        self._next_draw = time.monotonic() + REDRAW_SECONDS
        if self._bar is None:
            self._start()
        detail = detail or f"{done:,.0f}"
        self._bar.update(self._task, completed=done, total=total, detail=detail, refresh=True)

    def _start(self) -> None:
        from rich import progress
        from rich.console import Console

        self._bar = progress.Progress(
            progress.TextColumn("{task.description}", markup=False),
            progress.BarColumn(),
            progress.TextColumn("{task.fields[detail]}", markup=False),
            progress.TimeElapsedColumn(),
            console=Console(stderr=True),
            auto_refresh=False,
            transient=True,
            redirect_stdout=False,
            redirect_stderr=False,
        )
        self._task = self._bar.add_task(self._title, total=self._total, detail="")
        self._bar.start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._bar is not None:
            self._bar.stop()
