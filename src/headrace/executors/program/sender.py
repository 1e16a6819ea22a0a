"""The trainer's side: takes a snapshot of the program, and tells whether it has changed."""

from __future__ import annotations

import itertools
import pickle
import sys
from collections import Counter, OrderedDict
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from headrace.executors.program.bytecode import resets, writes
from headrace.executors.program.checks import lazy_draws, numbering
from headrace.executors.program.manifest import (
    PLAN,
    SUBCLASSES,
    Constant,
    DrawnBy,
    InRecord,
    Key,
    Manifest,
    Parts,
    PickleRecord,
    Shipment,
    Value,
)
from headrace.executors.program.modules import imports, libraries, settings
from headrace.executors.program.objects import classes, generators, memos, reducing
from headrace.executors.program.records.recorder import RecordCache, Recording
from headrace.executors.program.survey.code import CodeSurvey, Variable
from headrace.executors.program.survey.unnamed import UnnamedVariables
from headrace.graph.access import is_generator
from headrace.graph.interfaces import Sharding, user_sources
from headrace.graph.node import Node
from headrace.scheduler.planning.planner import Plan
from headrace.support import pickling
from headrace.support.errors import PipelineError
from headrace.support.system.memory_file import MemoryFile
from headrace.support.system.ranks import in_step

MOST_REMEMBERED_GENERATORS = 1024
MOST_BYTES_OF_CHANGES = 16_000

_loaders = itertools.count()

_loaders_given: OrderedDict[int, tuple[Any, int]] = OrderedDict()
"""How many loaders each generator has gone to, so that the next does not draw the same again."""


class _Snapshot(NamedTuple):
    manifest: Manifest
    files: dict[bytes, MemoryFile]
    needed: set[Key]
    """The records and variables that the pipeline's code reaches."""

    objects: dict[Key, Any]
    """They are kept alive, since their ids are keys."""


class Sender:
    """`remote` is for workers that may be on other machines."""

    def __init__(self, *, remote: bool, most_workers: int) -> None:
        self._remote, self._most_workers = remote, most_workers
        self._number = next(_loaders)
        self._known = RecordCache()
        self._written: tuple[Manifest, MemoryFile] | None = None
        self._rest: UnnamedVariables | None = None
        self._sent: _Snapshot | None = None
        self._unpicklable: dict[Variable, tuple[Any, bool]] = {}
        self._salts: dict[Key, int] = {}
        self._snapshots = itertools.count()
        self.files: dict[bytes, MemoryFile] = {}
        self.shipment: Shipment | None = None

    def choose(self, plan: Plan, pipeline: Node) -> None:
        self._plan, self._pipeline = plan, pipeline

    def update(self, *, only_essentials: bool = False) -> bool:
        """Whether there is a new `shipment` of the chosen plan.

        With `only_essentials`, there is none for a change that the pipeline is not known to depend
        on. A full buffer is not worth losing to an import, or to the trainer's count of its steps.
        """
        known, plan, pipeline = self._known, self._plan, self._pipeline
        kept, known.kept = known.kept, []  # alive until this snapshot is made
        trusted = {} if known.arrays and writes.unlocks_arrays() else known.arrays
        known.arrays = {key: each for key, each in trusted.items() if _is_frozen(each[0])}
        try:
            snapshot = self._snapshot(plan, pipeline)
        except BaseException:
            self._known, self._rest = RecordCache(), None  # They may name unwritten blobs.
            raise
        del kept
        if self._sent is None:
            changed = True
        elif only_essentials:
            changed = _differ_in_essentials(self._sent.manifest, snapshot)
        else:
            changed = snapshot.manifest != self._sent.manifest
        if changed:
            self._sent, (file, changes) = snapshot, self._write(snapshot.manifest)
            self.files = {file.token: file, **known.blobs.files, **snapshot.files}
            self.shipment = Shipment(file.token, list(self.files), len(plan.programs), changes)
        return changed

    def _write(self, manifest: Manifest) -> tuple[MemoryFile, dict[Key, PickleRecord]]:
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

    def _snapshot(self, plan: Plan, pipeline: Node) -> _Snapshot:
        roots: dict[Key, Any] = {("program", i): each for i, each in enumerate(plan.programs)}
        roots[PLAN] = plan._replace(programs=[])
        modules = libraries.scan_modules()
        writes.scan(modules.own)
        recording, survey = self._pack(roots, pipeline, modules)
        run_by_workers = survey.run_by_workers()
        self._mark_resets(recording, survey, run_by_workers)
        self._unpicklable = survey.unpicklable
        variables = (each for values in survey.variables.values() for each in values.values())
        holds = {key: record.holds for key, record in recording.records.items()}
        used = _reached([*roots, SUBCLASSES, *_keys_in(variables)], holds)
        self._forget_all_but(used, recording)
        graph = {
            key: {*holds.get(key, ()), *survey.reads.get(key, ())}
            for key in {*holds, *survey.reads}
        }
        objects = {key: value for key, value in recording.objects.items() if key in used}
        # Each rank makes all of a stream that it shards, and must find it as the others do.
        stages = pipeline.walk()
        rank = (
            None
            if any(isinstance(n, Sharding) and not n.output.indexed for n in stages)
            else in_step()
        )
        run_once = [plan.assignments[n.number].segment for n in pipeline.walk() if is_generator(n)]
        manifest = Manifest(
            records={key: record for key, record in recording.records.items() if key in used},
            blobs=self._known.blobs.keep(used),
            variables=dict(survey.variables),
            library_constants=modules.constants,
            settings=_pickled(settings.of_this_process(remote=self._remote)),
            # A node may have an older file at the same path, so its own `sys.path` decides.
            origins={} if self._remote else imports.origins(modules.own),
            plugins=libraries.plugins_for(survey.libraries),
            classes={classes.token_for(v): k for k, v in objects.items() if reducing.is_class(v)},
            memos={
                key: memos.times_cleared(value)
                for key, value in objects.items()
                if type(value) is memos.Memoised and reducing.is_own(value)
            },
            counters=frozenset(survey.counters),
            generators=self._generators(objects, graph, recording, list(roots), run_once),
            keeps_global_draws=min(run_once, default=None),
            rank=0 if rank is None else rank.number,
            loader=self._number,
        )
        if self._most_workers > 1 and (blanks := {*recording.blanks, *survey.blanks}):
            spread = _reached(roots.keys() - _run_alone(run_once), graph)
            numbering.refuse([f for f in run_by_workers if ("code", id(f)) in spread], blanks)
        if manifest.generators:
            lazy_draws.refuse(recording.generator_holders, run_by_workers, set(manifest.generators))
        files = {file.token: file for key, file in recording.files.items() if key in used}
        return _Snapshot(manifest, files, _reached(roots, graph), objects)

    def _pack(
        self, roots: dict[Key, Any], pipeline: Node, modules: libraries.LoadedModules
    ) -> tuple[Recording, CodeSurvey]:
        lists = [source.dataset for source in user_sources(pipeline)]
        elements = {id(each): each for each in lists if type(each) in (list, tuple) and each}
        while True:
            recording = Recording(self._known, elements)
            survey = CodeSurvey(recording, self._unpicklable)
            try:
                for key, root in roots.items():
                    recording.add_omitting(key, root, engine=True)
                survey.follow_code()
                if subclasses := survey.subclasses():
                    recording.add(SUBCLASSES, subclasses)
                    survey.follow_code()
                survey.refuse_omissions_in_use()
            except Exception as error:
                raise _cannot_send(pipeline, error) from error
            for module, name in settings.VARIABLES:
                if module in sys.modules:
                    survey.add(None, module, ("", name), getattr(sys.modules[module], name, None))
            survey.add_patches()
            if recording.found_sharing:
                self._rest = None
                continue
            survey.judge_the_missing()
            if self._rest is None or not self._rest.add_if_unchanged(recording, survey, modules):
                self._rest = UnnamedVariables(recording, survey, modules)
            if not recording.found_sharing:
                return recording, survey
            self._rest = None

    def _mark_resets(self, recording: Recording, survey: CodeSurvey, functions: list[Any]) -> None:
        """Makes their records differ from the last. Neither pickle nor marshal reads the mark."""
        mark = str(next(self._snapshots)).encode()
        for name in resets.names_reset({*recording.blanks, *survey.blanks}, functions):
            for key in recording.blanks[name] | survey.blanks[name]:
                if (record := recording.records.get(key)) is not None:
                    recording.records[key] = record._replace(data=record.data + mark)
            for module, slot, _ in survey.blanks[name]:
                if isinstance(value := survey.variables[module].get(slot), Constant):
                    survey.variables[module][slot] = Constant(value.marshalled + mark)

    def _forget_all_but(self, used: set[Key], recording: Recording) -> None:
        known = self._known
        known.shared = {key: each for key, each in known.shared.items() if key in recording.objects}
        known.contents = {key: each for key, each in known.contents.items() if key in used}
        known.lists = {key: each for key, each in known.lists.items() if key in recording.digested}
        known.arrays = {
            key: each for key, each in known.arrays.items() if key in recording.digested
        }
        recording.owners.clear()

    def _generators(
        self,
        objects: dict[Key, Any],
        graph: dict[Key, set[Key]],
        recording: Recording,
        roots: list[Key],
        run_once: list[int],
    ) -> dict[Key, tuple[DrawnBy, int]]:
        """One that only one generator function or serial stage uses draws as in the plain loop."""
        keys = [key for key, value in objects.items() if generators.is_generator(value)]
        self._salts = {key: self._salts[key] for key in keys if key in self._salts}
        if not keys:
            return {}
        alone = _run_alone(run_once)
        reached = {root: _reached([root], graph) for root in roots}
        beside_elements = _reached(roots, graph | {key: set() for key in recording.elements})
        holders = Counter(key for record in recording.records.values() for key in record.holds)
        found = {}
        for key in keys:
            if key not in self._salts:
                self._salts[key] = _count_a_loader(objects[key])
            users = [root for root in roots if key in reached[root]]
            if len(users) != 1 or users[0] not in alone:
                of_one = bool(users) and key not in beside_elements and holders[key] == 1
                found[key] = DrawnBy.ONE_ELEMENT if of_one else DrawnBy.WORKERS, self._salts[key]
        return found


def _run_alone(run_once: list[int]) -> set[Key]:
    """The roots whose code runs in one place only: serial stages, and these generators."""
    return {PLAN, *(("program", number) for number in run_once)}


def _differ_in_essentials(before: Manifest, snapshot: _Snapshot) -> bool:
    now = snapshot.manifest
    for key in snapshot.needed:
        if before.records.get(key) != now.records.get(key):
            return True
        if isinstance(key, Variable):
            old, new = (each.variables.get(key.module, {}).get(key.slot) for each in (before, now))
            if old != new:
                return True
    if any(
        before.memos.get(key) != now.memos[key] for key in snapshot.needed.intersection(now.memos)
    ):
        return True
    return libraries.public_constants_differ(
        before.library_constants, now.library_constants
    ) or any(
        now.settings.get(name) != data and not settings.SETTINGS[name].is_incidental
        for name, data in before.settings.items()
    )


def _count_a_loader(generator: Any) -> int:
    _, count = _loaders_given.pop(id(generator), (generator, -1))
    _loaders_given[id(generator)] = generator, count + 1
    if len(_loaders_given) > MOST_REMEMBERED_GENERATORS:
        _loaders_given.popitem(last=False)
    return count + 1


def _reached(starts: Iterable[Key], edges: dict[Key, Any]) -> set[Key]:
    reached, waiting = set(), list(starts)
    while waiting:
        if (key := waiting.pop()) not in reached:
            reached.add(key)
            waiting += edges.get(key, ())
    return reached


def _keys_in(values: Iterable[Value]) -> Iterable[Key]:
    for value in values:
        if isinstance(value, InRecord):
            yield value.key
        elif isinstance(value, Parts):
            yield from _keys_in(value.parts.values())


def _is_frozen(array: np.ndarray[Any, Any]) -> bool:
    while isinstance(array.base, np.ndarray) and not array.flags.writeable:
        array = array.base
    return not array.flags.writeable and (array.base is None or isinstance(array.base, bytes))


def _pickled(values: dict[str, Any]) -> dict[str, bytes]:
    pickles = {}
    for name, value in values.items():
        try:
            pickles[name] = pickling.dumps(value)
        except Exception as error:
            raise PipelineError(
                f"Workers need the trainer's setting of {name}, which cannot be pickled: {error}. "
                'Use plain values there, or prefetch(mode="thread").'
            ) from error
    return pickles


def _culprit(pipeline: Node) -> str:
    for node in pipeline.walk():
        recording = Recording(RecordCache(), {})
        try:
            recording.add_omitting(PLAN, node.with_inputs(), engine=True)
            survey = CodeSurvey(recording, {})
            survey.follow_code()
            survey.refuse_omissions_in_use()
        except Exception:
            return f"stage {node.name}"
    return "the pipeline"


def _cannot_send(pipeline: Node, error: Exception) -> PipelineError:
    return PipelineError(
        f"Something that {_culprit(pipeline)} holds or refers to cannot be pickled, so it cannot "
        f"reach the worker processes: {str(error).rstrip('.')}. Make such an object in each worker "
        'with hr.per_worker(factory), or use prefetch(mode="thread").'
    )
