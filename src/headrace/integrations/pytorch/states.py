"""A `DataLoader`'s saved state. It is JSON, unless the user's own states within it are not."""

from collections.abc import Mapping, Sized
from typing import Any

from headrace.integrations.pytorch import draws
from headrace.integrations.pytorch.epoch import EpochProgress
from headrace.support.arguments import type_name
from headrace.support.errors import StateError
from headrace.support.system.ranks import in_step

FORMAT, VERSION = "headrace DataLoader", 1

BETWEEN, WITHIN, SPENT = "between epochs", "within an epoch", "after an epoch's last batch"

ACCELERATES_MARK = "_iterator_finished"
"""Accelerate adds this field to the state of a loader that it has prepared."""

_FIELDS = {
    "format": str,
    "version": int,
    "phase": str,
    "epoch": int,
    "rank": list,
    "setup": dict,
    "seeds": list,
    "globals": dict,
    "sampler": dict,
    "snapshots": list,
    "progress": dict,
}


def write(
    loader: Any, epoch: EpochProgress, *, without_the_last: bool = False, is_spent: bool = False
) -> dict[str, Any]:
    """With `is_spent`, the first iterator after a load is empty, even if the epoch has ended."""
    if epoch.has_ended and not is_spent:
        phase = BETWEEN
    else:
        phase = SPENT if is_spent or (epoch.is_spent and not without_the_last) else WITHIN
    # Other workers start each epoch from the trainer's dataset.
    lasts = loader.persistent_workers or not loader.num_workers
    return {
        "format": FORMAT,
        "version": VERSION,
        "phase": phase,
        "epoch": epoch.number + (phase == BETWEEN),
        "rank": _rank(),
        "setup": _setup(loader, epoch),
        "seeds": list(epoch.seeds),
        "globals": draws.save_globals(),
        "sampler": epoch.sampling.save_between_epochs(),
        "snapshots": epoch.last_snapshots() if lasts else [],
        "progress": epoch.save(without_the_last=without_the_last) if phase == WITHIN else {},
    }


def is_of_this_rank(state: Mapping[str, Any]) -> bool:
    return bool(state["rank"] == _rank())


def checked(loader: Any, given: Any, blank: EpochProgress) -> dict[str, Any]:
    """A copy of the state, if `loader` can go on from it."""
    _check_whole(given)
    state: dict[str, Any] = dict(given)
    if state.get(ACCELERATES_MARK) and state["phase"] != BETWEEN:
        state |= {"phase": BETWEEN, "epoch": state["epoch"] + 1}
    snapshots = [each[3] for each in state["progress"].get("places", ())] + state["snapshots"]
    has_own = any(each and each["own"] for each in snapshots)
    if not is_of_this_rank(state) and (
        state["phase"] == WITHIN or has_own or state["sampler"]["own"]
    ):
        raise StateError(
            "This state was saved by rank {} of {}, but this is rank {} of {}. Within an epoch, "
            "each rank needs the state that it saved itself.".format(*state["rank"], *_rank())
        )
    if state["phase"] == WITHIN:
        own = _setup(loader, blank)
        for name, then in state["setup"].items():
            if own.get(name) != then and (name != "num_workers" or blank.is_stream or has_own):
                raise StateError(
                    f"This state is from a DataLoader whose {name} was {then!r}, but this one's "
                    f"is {own.get(name)!r}. Build it as it was, or load no state."
                )
    return state


def _check_whole(state: Any) -> None:
    if not isinstance(state, Mapping) or state.get("format") != FORMAT:
        raise StateError(
            f"Expected what the state_dict() of an hr.DataLoader gave, but got another "
            f"{type_name(state)}. Those of an hr.Loader and of torchdata do not fit."
        )
    if type(state.get("version")) is int and state["version"] > VERSION:
        raise StateError(
            f"This state has format version {state['version']}, from a newer Headrace. This one "
            f"reads up to version {VERSION}. Upgrade it with pip install --upgrade headrace."
        )
    for name, kind in _FIELDS.items():
        if not isinstance(state.get(name), kind):
            raise StateError(
                f"This state is cut or edited: expected {kind.__name__} as its {name}, but got "
                f"{type_name(state.get(name))}. Pass it whole, as state_dict() gave it."
            )


def _setup(loader: Any, epoch: EpochProgress) -> dict[str, Any]:
    is_sized = isinstance(loader.dataset, Sized) and not epoch.is_stream
    return {
        "kind of dataset": "iterable" if epoch.is_stream else "map-style",
        "dataset's length": len(loader.dataset) if is_sized else None,
        "batch_size": loader.batch_size,
        "drop_last": loader.drop_last,
        "num_workers": loader.num_workers,
    }


def _rank() -> list[int]:
    rank = in_step()
    return [0, 1] if rank is None else [rank.number, rank.ranks]
