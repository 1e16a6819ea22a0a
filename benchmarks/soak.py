"""Kills workers at random, and now and then the trainer, which resumes from its last state.

The output's hash must equal an undisturbed run's, and PSS, descriptors and mappings must stay flat.
"""

import argparse
import contextlib
import itertools
import json
import random
import statistics
import sys
import tempfile
import time
import warnings
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import psutil

import headrace as hr

STEP_SECONDS = 0.004
BATCHES_BETWEEN_KILLS = 250
SECONDS_BETWEEN_KILLS = 0.0, 1.0
KILLS_A_TRAINER = 20
MOST_GROWTH = 1.1


def episode(seed: int) -> Iterator[dict[str, Any]]:
    for step in range(50 + seed % 100):
        yield {"frame": np.full((112, 112, 3), (seed + step) % 251, np.uint8), "step": step}


def flicker(row: dict[str, Any], rng: np.random.Generator) -> dict[str, Any]:
    return row | {"frame": row["frame"] + rng.integers(5, dtype=np.uint8)}


def pipeline() -> hr.Dataset[Any]:
    steps = hr.range(500).shuffle().interleave(episode, cycle=4).filter(lambda r: r["step"] % 7)
    return steps.shuffle(buffer=200).repeat().random_map(flicker).window(2).batch(4)


def digest_after(digest: int, batch: dict[str, Any]) -> int:
    return zlib.crc32(batch["step"], zlib.crc32(batch["frame"], digest))


def train(checkpoint: Path) -> None:
    """Saves after every batch, by a rename, as it may be killed at any moment."""
    warnings.simplefilter("ignore", RuntimeWarning)
    digest, draft = 0, checkpoint.with_suffix(".new")
    with pipeline().prefetch(memory="64MB", workers=3) as loader:
        if checkpoint.exists():
            digest, state = json.loads(checkpoint.read_text())
            loader.load_state_dict(state)
        for batch in loader:
            digest = digest_after(digest, batch)
            draft.write_text(json.dumps([digest, loader.state_dict()]))
            draft.replace(checkpoint)
            time.sleep(STEP_SECONDS)


class Usage(NamedTuple):
    pss_mb: float
    descriptors: float
    mappings: float


def usage_of(processes: list[psutil.Process]) -> Usage:
    return Usage(
        sum(process.memory_full_info().pss for process in processes) / 1e6,
        sum(process.num_fds() for process in processes),
        sum(len(process.memory_maps(grouped=False)) for process in processes),
    )


def disturb(checkpoint: Path, seconds: float) -> tuple[list[list[Usage]], int]:
    """The usage before each kill, for each life of the trainer; and the number of kills."""
    rng, deadline, lives, kills = random.Random(0), time.monotonic() + seconds, [], 0
    while time.monotonic() < deadline:
        trainer = psutil.Popen([sys.executable, "-m", "benchmarks.soak", "--train", checkpoint])
        usages: list[Usage] = []
        children: list[psutil.Process] = []
        try:
            while len(usages) < KILLS_A_TRAINER and time.monotonic() < deadline:
                _wait_for_progress(checkpoint, trainer)
                time.sleep(rng.uniform(*SECONDS_BETWEEN_KILLS))
                if trainer.poll() is not None:
                    raise SystemExit("The trainer ended by itself.")
                with contextlib.suppress(psutil.NoSuchProcess):
                    if len(children := trainer.children(recursive=True)) >= 5:
                        usages.append(usage_of([trainer, *children]))
                        rng.choice(children).kill()
                        kills += 1
            time.sleep(rng.random())
            children = trainer.children(recursive=True)
        finally:
            trainer.kill()
            trainer.wait()
        time.sleep(2)
        if left := [child for child in children if _is_alive(child)]:
            raise SystemExit(f"Processes outlived their trainer: {left}")
        lives.append(usages)
    return lives, kills


def _wait_for_progress(checkpoint: Path, trainer: psutil.Popen) -> None:
    """For longer than its buffer lasts. A loader rightly gives up if it never gets anywhere."""

    def taken() -> int:
        return int(json.loads(checkpoint.read_text())[1]["taken"]) if checkpoint.exists() else 0

    goal = taken() + BATCHES_BETWEEN_KILLS
    while taken() < goal and trainer.poll() is None:
        time.sleep(0.05)


def _is_alive(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.NoSuchProcess):
        return bool(process.is_running() and process.status() != psutil.STATUS_ZOMBIE)
    return False


def _medians(usages: list[Usage]) -> Usage:
    return Usage(*map(statistics.median, zip(*usages, strict=True)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=600)
    parser.add_argument("--train", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.train:
        return train(arguments.train)
    with tempfile.TemporaryDirectory() as folder:
        checkpoint = Path(folder) / "checkpoint.json"
        lives, kills = disturb(checkpoint, arguments.seconds)
        digest, state = json.loads(checkpoint.read_text())
    expected = 0
    for batch in itertools.islice(pipeline(), state["taken"]):
        expected = digest_after(expected, batch)
    print(f"{state['taken']:,} batches; {kills} processes and {len(lives)} trainers killed")
    print(f"hash {digest:08x}, undisturbed {expected:08x}")
    early = _medians([usage for life in lives for usage in life[: -(-len(life) // 4)]])
    late = _medians([usage for life in lives for usage in life[-len(life) // 4 :]])
    for name, first, last in zip(Usage._fields, early, late, strict=True):
        print(f"{name}: {first:,.0f} early in a trainer's life, {last:,.0f} late in it")
    grown = any(last > MOST_GROWTH * first for first, last in zip(early, late, strict=True))
    sys.exit(digest != expected or grown)


if __name__ == "__main__":
    main()
