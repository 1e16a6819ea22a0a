"""`headrace profile`: runs a pipeline against a consumer that sleeps."""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import math
import os
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from headrace.api.dataset import Dataset
from headrace.api.loading.loader import Loader
from headrace.cli.outcome import CommandError, Exit, Outcome, message_of
from headrace.cli.target import pipeline_in, split_target
from headrace.diagnosis.saving import checked_target
from headrace.diagnosis.stats import Stats
from headrace.executors.stacks import is_own_frame
from headrace.support.progress import REDRAW_SECONDS, Progress
from headrace.support.wording import counted, format_rate, format_seconds

DEFAULT_SECONDS = 10

_PREFETCH_OPTIONS = "size", "memory", "workers", "mode", "timeout"
_OUTPUTS = {"report": "report.html", "trace": "trace.json"}


def profile(options: argparse.Namespace) -> Outcome:
    file, name = split_target(options.target)
    outputs = _outputs(options, file)
    seconds = options.seconds
    if seconds is None:
        seconds = math.inf if options.steps else DEFAULT_SECONDS
    consumer = _Consumer(options.step_ms / 1000, options.steps or math.inf, seconds)
    with (
        _stdout_to_stderr(),
        _blaming(file),
        _loader_of(pipeline_in(file, name), name, options) as loader,
    ):
        consumer.run(loader)
        loader._driver.consumption.end()  # or the time that it takes to write would count as a step
        stats = loader.stats()
        for kind, path in outputs.items():
            try:
                getattr(loader, kind)(path)
            except OSError as error:
                why = f"--{kind}: {path} could not be written: {error.strerror or error}."
                raise CommandError(Exit.FAILED, why) from error
    if not consumer.taken:
        if consumer.ending == "interrupted":
            raise KeyboardInterrupt
        raise CommandError(Exit.FAILED, f"{name} gave no elements.{_where_lost(stats)}")
    return _outcome(consumer, stats, outputs)


def _outputs(options: argparse.Namespace, script: Path) -> dict[str, Path]:
    """They are checked first, so that a long run is not lost."""
    outputs: dict[str, Path] = {}
    for kind, example in _OUTPUTS.items():
        if (given := getattr(options, kind)) is not None:
            try:
                path = checked_target(given, example).absolute()  # the script may change folder
            except (OSError, ValueError) as error:
                raise CommandError(Exit.USAGE, f"--{kind}: {message_of(error)}") from None
            if not os.access(path if path.exists() else path.parent, os.W_OK):
                raise CommandError(
                    Exit.USAGE, f"--{kind}: {path} cannot be written. Choose another."
                )
            if path.resolve() in (each.resolve() for each in (script, *outputs.values())):
                raise CommandError(
                    Exit.USAGE, f"--{kind} would overwrite {given}. Choose another path."
                )
            outputs[kind] = path
    return outputs


def _loader_of(
    pipeline: Dataset[Any] | Loader[Any], name: str, options: argparse.Namespace
) -> Loader[Any]:
    chosen = {key: value for key in _PREFETCH_OPTIONS if (value := vars(options)[key]) is not None}
    if isinstance(pipeline, Loader):
        if chosen:
            raise CommandError(
                Exit.USAGE,
                f"--{next(iter(chosen))} is for a Dataset, but {name} is a Loader, which has its "
                "own. Name the dataset before its prefetch().",
            )
        return pipeline
    try:
        return pipeline.prefetch(**chosen)
    except (TypeError, ValueError) as error:
        raise CommandError(Exit.USAGE, str(error)) from None


@contextlib.contextmanager
def _stdout_to_stderr() -> Iterator[None]:
    """What the script and its workers print would spoil the JSON."""
    sys.stdout.flush()
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        sys.stdout.flush()
        os.dup2(saved, 1)
        os.close(saved)


@contextlib.contextmanager
def _blaming(script: Path) -> Iterator[None]:
    try:
        yield
    except CommandError:
        raise
    except (Exception, SystemExit) as error:
        frames = traceback.extract_tb(error.__traceback__)
        lines = [frame.lineno for frame in frames if frame.filename == str(script)]
        place = f"{script}, line {lines[-1]}" if lines else str(script)
        sentences = [f"{message_of(error).rstrip('.')}.", *getattr(error, "__notes__", ())]
        words = " ".join(sentences).split("\n")
        if isinstance(error, TimeoutError):  # in one line, our own frames would bury the stuck call
            words = [line for line in words if not is_own_frame(line)]
        code = Exit.MISSING_LIBRARY if isinstance(error, ModuleNotFoundError) else Exit.FAILED
        text = f"{place}: {type(error).__name__}: {' '.join(map(str.strip, words))}"
        raise CommandError(code, f"{text} (--traceback shows more)") from error


class _Consumer:
    """Sleeps for each element, as a trainer does while its accelerator works."""

    def __init__(self, step_seconds: float, most_steps: float, most_seconds: float) -> None:
        self.step_seconds = step_seconds
        self._most_steps = most_steps
        self._most_seconds = most_seconds
        self.taken = 0
        self.ending = "data"
        self.startup_seconds = 0.0
        self.seconds = 0.0
        """The time since the first element came."""

        self._first_at: float | None = None
        self._slept = 0.0

    def run(self, loader: Loader[Any]) -> None:
        began = time.monotonic()
        try:
            elements = iter(loader)  # pre-passes show their own progress
            with self._progress():
                self._consume(elements)
        except KeyboardInterrupt:
            self.ending = "interrupted"
        self.startup_seconds = (self._first_at or began) - began

    def _consume(self, elements: Iterator[Any]) -> None:
        for _ in elements:
            now = time.monotonic()
            self._first_at = self._first_at or now
            self.taken += 1
            if self.step_seconds:
                time.sleep(self.step_seconds)
                self._slept += time.monotonic() - now
                now = time.monotonic()
            self.seconds = now - self._first_at
            if self.taken >= self._most_steps or self.seconds >= self._most_seconds:
                self.ending = "steps" if self.taken >= self._most_steps else "seconds"
                return

    @contextlib.contextmanager
    def _progress(self) -> Iterator[None]:
        """On a thread, so that it goes on moving during a stall."""
        done = threading.Event()

        def draw(progress: Progress) -> None:
            while not done.wait(REDRAW_SECONDS):
                progress.show(*self._state())

        with Progress("Profiling", 1.0) as progress:
            drawer = threading.Thread(target=draw, args=(progress,), daemon=True)
            if progress.visible:
                drawer.start()
            try:
                yield
            finally:
                done.set()
                if drawer.is_alive():
                    drawer.join()

    def _state(self) -> tuple[float, str]:
        if self._first_at is None:
            return 0.0, "waiting for the first element"
        seconds = max(1e-9, time.monotonic() - self._first_at)
        detail = f"{counted(self.taken, 'element')}, {self.taken / seconds:,.1f} a second"
        if self.step_seconds:
            # One step may be under way.
            waited = max(0.0, seconds - self._slept - self.step_seconds)
            detail += f", waiting {waited / seconds:.0%}"
        return max(self.taken / self._most_steps, seconds / (self._most_seconds or 1e-9)), detail


def _where_lost(stats: Stats) -> str:
    empty = (each for each in stats.stages if not each.elements_out)
    if (stage := next(empty, None)) is None or not stage.elements_in:
        return ""
    return f" {stage.name} took {stage.elements_in:,} and gave none."


def _outcome(consumer: _Consumer, stats: Stats, outputs: dict[str, Path]) -> Outcome:
    stalls = consumer.step_seconds > 0 and stats.slow_side in ("producer", "bursts")
    code = Exit.STALLS if stalls else Exit.OK
    rate = consumer.taken / consumer.seconds if consumer.seconds else None
    step = f"a step of {format_seconds(consumer.step_seconds)}"
    ending = {"data": " Then the data ended.", "interrupted": " Then it was interrupted."}
    pace = f": {format_rate(rate)}" if rate else ""
    lines = [
        f"Took {counted(consumer.taken, 'element')} in {format_seconds(consumer.seconds)}, with "
        f"{step if consumer.step_seconds else 'no step'}{pace}.",
        f"The first came after {format_seconds(consumer.startup_seconds)}."
        + ending.get(consumer.ending, ""),
        "",
        *str(stats).split("\n"),
    ]
    if not consumer.step_seconds:
        lines += ["", "No pipeline keeps up with no step. Pass your own step's time as --step-ms."]
    if outputs:
        lines += ["", *(f"Wrote the {kind} to {path}" for kind, path in outputs.items())]
    document = {
        "step_ms": consumer.step_seconds * 1000,
        "elements": consumer.taken,
        "seconds": consumer.seconds,
        "elements_per_second": rate,
        "startup_seconds": consumer.startup_seconds,
        "ended_by": consumer.ending,
        "stats": dataclasses.asdict(stats),
        **{kind: str(outputs[kind]) if kind in outputs else None for kind in _OUTPUTS},
    }
    return Outcome(Exit.INTERRUPTED if consumer.ending == "interrupted" else code, lines, document)
