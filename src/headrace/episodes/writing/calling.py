"""The arguments that both writers of episodes take."""

import os
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from headrace.api.sources import source
from headrace.episodes.episode import Episode
from headrace.formats.writing.drafts import DraftFolder
from headrace.formats.writing.driver import Unwritable, Workers, length_of
from headrace.support.arguments import type_name, whole_number
from headrace.support.system.machine import usable_cores


class Job(NamedTuple):
    episodes: Iterable[Any]
    workers: Workers
    total: int | None

    @property
    def threads(self) -> int:
        """For each worker's encoder. With few episodes, they take the cores that are left."""
        return max(1, usable_cores() // max(1, self.workers.number))


def job_of(episodes: object, workers: int | None, writer: str) -> Job:
    if isinstance(episodes, Episode):
        raise TypeError(f"{writer} expected several episodes, but got one. Write [episode].")
    if isinstance(episodes, str | bytes | os.PathLike | Mapping) or not isinstance(
        episodes, Iterable
    ):
        raise TypeError(
            f"{writer} expected a dataset or a list of episodes and then a folder, but got "
            f"{type_name(episodes)} first."
        )
    total = length_of(episodes, writer)
    number = usable_cores() if workers is None else whole_number(workers, f"{writer}'s workers", 0)
    number = min(number, total or number)
    if isinstance(episodes, list | tuple):  # Processes would need a copy of all its arrays.
        return Job(source(list(episodes)), Workers(number, "thread"), total)
    return Job(episodes, Workers(number), total)


def refuse_none(draft: DraftFolder, writer: str) -> None:
    if not draft.count:
        raise Unwritable(f"{writer} expected at least one episode, but got none.")
