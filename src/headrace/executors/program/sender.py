"""The trainer's side: decides whether the program has changed, and lays it out for the workers.

An executor calls `choose` with a plan and `update` before each epoch. If that returns true, it
sends `shipment` and `files` to each worker's `Replica`. The test for a change is to pickle again
and compare, which is exact and asks nothing of the user's objects.
"""

import pickle

from headrace.executors.program.manifest import Key, Manifest, PickleRecord, Shipment
from headrace.executors.program.modules import constants, settings
from headrace.executors.program.snapshot import Snapshot, SnapshotTaker
from headrace.executors.program.survey.table import Variable
from headrace.graph.node import Node
from headrace.scheduler.planning.planner import Plan
from headrace.support.system.memory_file import MemoryFile

MOST_BYTES_OF_CHANGES = 16_000
"""Up to this size, changed records go in the message itself, and no new manifest is written."""


class Sender:
    """`remote` is for workers that may be on other machines."""

    def __init__(self, *, remote: bool, most_workers: int) -> None:
        self._snapshots = SnapshotTaker(remote=remote, most_workers=most_workers)
        self._written: tuple[Manifest, MemoryFile] | None = None
        self._sent: Snapshot | None = None
        self.files: dict[bytes, MemoryFile] = {}
        self.shipment: Shipment | None = None

    def choose(self, plan: Plan, pipeline: Node) -> None:
        self._plan, self._pipeline = plan, pipeline

    def update(self, *, only_essentials: bool = False) -> bool:
        """Takes a snapshot of the chosen plan, and tells whether there is a new `shipment`.

        With `only_essentials`, there is none for a change that the pipeline is not known to depend
        on. A full buffer is not worth losing to an import, or to the trainer's count of its steps.
        """
        snapshot = self._snapshots.take(self._plan, self._pipeline)
        if self._sent is None:
            changed = True
        elif only_essentials:
            changed = _differ_in_essentials(self._sent.manifest, snapshot.manifest, snapshot.needed)
        else:
            changed = snapshot.manifest != self._sent.manifest
        if changed:
            self._sent, (file, changes) = snapshot, self._write(snapshot.manifest)
            self.files = {file.token: file, **snapshot.files}
            self.shipment = Shipment(
                file.token, list(self.files), len(self._plan.programs), changes
            )
        return changed

    def _write(self, manifest: Manifest) -> tuple[MemoryFile, dict[Key, PickleRecord]]:
        """The file of this manifest or of an earlier one, and the records that differ from it."""
        if self._written is not None:
            old, file = self._written
            changes = {
                k: each for k, each in manifest.records.items() if old.records.get(k) != each
            }
            is_little = sum(len(each.data) for each in changes.values()) < MOST_BYTES_OF_CHANGES
            if is_little and old._replace(records=old.records | changes) == manifest:
                return file, changes
        file = MemoryFile()
        file.append(pickle.dumps(manifest, 5))
        self._written = manifest, file
        return file, {}


def _differ_in_essentials(before: Manifest, now: Manifest, needed: set[Key]) -> bool:
    for key in needed:
        if before.records.get(key) != now.records.get(key):
            return True
        if key in now.memos and before.memos.get(key) != now.memos[key]:
            return True
        if isinstance(key, Variable):
            old, new = (each.variables.get(key.module, {}).get(key.slot) for each in (before, now))
            if old != new:
                return True
    return constants.public_ones_differ(before.library_constants, now.library_constants) or any(
        now.settings.get(name) != data and not settings.SETTINGS[name].is_incidental
        for name, data in before.settings.items()
    )
