"""One round: each contender starts and warms up alone, and then all are timed in short turns.

A shared machine can halve its speed for seconds. Turns give every contender the same mix of its
fast and slow spells, which whole trials, one after another, do not.
"""

from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack

from benchmarks.harness.trial import Trial, TrialFailed
from benchmarks.harness.workload import Figures

TURN_SECONDS = 0.2
_LOOK_SECONDS = 0.05

Outcome = Figures | TrialFailed


def run_round(
    measures: Mapping[str, Callable[[], float | Figures]],
    *,
    variables: Mapping[str, Mapping[str, str]],
    time_limit: float,
    in_turns: bool,
) -> Iterator[tuple[str, Outcome]]:
    """Gives each contender's outcome as its trial ends. `variables` add to its environment."""
    waiting: deque[tuple[str, Trial]] = deque()
    with ExitStack() as stack:
        for name, measure in measures.items():
            trial = Trial(measure, time_limit, variables.get(name, {}))
            stack.callback(trial.close)
            while (outcome := _run(trial, _LOOK_SECONDS)) is None:
                if in_turns and trial.timing:
                    trial.suspend()
                    waiting.append((name, trial))
                    break
            else:
                yield name, outcome
        while waiting:
            name, trial = waiting.popleft()
            if (outcome := _run(trial, TURN_SECONDS)) is None:
                trial.suspend()
                waiting.append((name, trial))
            else:
                yield name, outcome


def _run(trial: Trial, seconds: float) -> Outcome | None:
    """A trial that has ended is closed at once, as its workers may still be running."""
    try:
        outcome: Outcome | None = trial.run_for(seconds)
    except TrialFailed as failure:
        outcome = failure
    if outcome is not None:
        trial.close()
    return outcome
