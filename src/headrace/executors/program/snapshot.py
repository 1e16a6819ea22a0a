"""Takes a snapshot of the trainer's program, by the steps that `__init__.py` lists.

What a snapshot has learned, such as digests and blobs, is kept so that the next one is cheap. That
never changes the result: it is used only while a digest or the addresses show that it still holds.
If the pipeline needs something that cannot travel, the error names the stage that holds it.
"""

import itertools
import sys
from typing import Any, NamedTuple

from headrace.executors.program.bytecode import index, names, resets
from headrace.executors.program.checks import lazy_draws, numbering
from headrace.executors.program.draws.assigning import StreamAssigner
from headrace.executors.program.manifest import (
    PLAN,
    SUBCLASSES,
    Constant,
    Key,
    Manifest,
    program_key,
    reachable,
    records_in,
)
from headrace.executors.program.modules import imports, libraries, plugins, settings
from headrace.executors.program.objects import classes, memos, reducing
from headrace.executors.program.records import recorder
from headrace.executors.program.records.recording import RecordCache, Recording
from headrace.executors.program.survey.code import CodeSurvey
from headrace.executors.program.survey.table import Unpicklable, VariableTable
from headrace.executors.program.survey.unnamed import UnnamedVariables
from headrace.graph.access import is_generator
from headrace.graph.interfaces import Sharding, user_sources
from headrace.graph.node import Node
from headrace.scheduler.planning.planner import Plan
from headrace.support import pickling
from headrace.support.errors import PipelineError
from headrace.support.system.memory_file import MemoryFile
from headrace.support.system.ranks import in_step

_loaders = itertools.count()


class Snapshot(NamedTuple):
    manifest: Manifest
    files: dict[bytes, MemoryFile]
    needed: set[Key]
    """The records and variables that the pipeline's code reaches."""

    objects: dict[Key, Any]
    """They are kept alive, since their ids are keys."""


class SnapshotTaker:
    def __init__(self, *, remote: bool, most_workers: int) -> None:
        self._remote, self._most_workers = remote, most_workers
        self._number = next(_loaders)
        self._known = RecordCache()
        self._unnamed: UnnamedVariables | None = None
        self._unpicklable: Unpicklable = {}
        self._streams = StreamAssigner()
        self._snapshots = itertools.count()

    def take(self, plan: Plan, pipeline: Node) -> Snapshot:
        kept, self._known.kept = self._known.kept, []
        self._known.forget_writable_arrays()
        try:
            snapshot = self._snapshot(plan, pipeline)
        except BaseException:
            self._known, self._unnamed = RecordCache(), None  # They may name unwritten blobs.
            raise
        del kept  # Until now, no new object could take an id that the last digests hold.
        return snapshot

    def _snapshot(self, plan: Plan, pipeline: Node) -> Snapshot:
        roots: dict[Key, Any] = {program_key(i): each for i, each in enumerate(plan.programs)}
        roots[PLAN] = plan._replace(programs=[])
        modules = libraries.scan_modules()
        index.scan(modules.own)
        recording, survey = self._record(roots, pipeline, modules)
        table, run_by_workers = survey.table, survey.run_by_workers()
        self._mark_resets(recording, table, run_by_workers)
        self._unpicklable = table.unpicklable
        variables = (each for values in table.variables.values() for each in values.values())
        of_variables = [key for value in variables for key in records_in(value)]
        holds = {key: record.holds for key, record in recording.records.items()}
        used = reachable([*roots, SUBCLASSES, *of_variables], holds)
        self._known.keep_only(used, recording)
        recording.owners.clear()
        reads = table.reads
        graph = {key: {*holds.get(key, ()), *reads.get(key, ())} for key in {*holds, *reads}}
        objects = {key: value for key, value in recording.objects.items() if key in used}
        run_once = [plan.assignments[n.number].segment for n in pipeline.walk() if is_generator(n)]
        run_alone = {PLAN, *map(program_key, run_once)}  # Their code runs in one process only.
        manifest = Manifest(
            records={key: record for key, record in recording.records.items() if key in used},
            blobs=self._known.blobs.keep(used),
            variables=dict(table.variables),
            library_constants=modules.constants,
            settings=_pickled(settings.of_this_process(remote=self._remote)),
            # A node may have an older file at the same path, so its own `sys.path` decides.
            origins={} if self._remote else imports.origins(modules.own),
            plugins=plugins.plugins_for(survey.libraries),
            classes={classes.token_for(v): k for k, v in objects.items() if names.is_class(v)},
            memos={
                key: memos.times_cleared(value)
                for key, value in objects.items()
                if type(value) is memos.Memoised and reducing.is_own(value)
            },
            counters=frozenset(survey.counters),
            generators=self._streams.assign(objects, graph, recording, list(roots), run_alone),
            keeps_global_draws=min(run_once, default=None),
            rank=_rank_for_draws(pipeline),
            loader=self._number,
        )
        if self._most_workers > 1 and (blanks := {*recording.blanks, *table.blanks}):
            spread = reachable(roots.keys() - run_alone, graph)
            numbering.refuse([f for f in run_by_workers if ("code", id(f)) in spread], blanks)
        if manifest.generators:
            lazy_draws.refuse(recording.generator_holders, run_by_workers, set(manifest.generators))
        files = {file.token: file for key, file in recording.files.items() if key in used}
        return Snapshot(manifest, self._known.blobs.files | files, reachable(roots, graph), objects)

    def _record(
        self, roots: dict[Key, Any], pipeline: Node, modules: libraries.LoadedModules
    ) -> tuple[Recording, CodeSurvey]:
        """Makes passes until one finds no more objects that two records share."""
        lists = [source.dataset for source in user_sources(pipeline)]
        elements = {id(each): each for each in lists if type(each) in (list, tuple) and each}
        while True:
            recording = Recording(self._known, elements)
            try:
                survey = _record_needed(recording, roots, self._unpicklable)
            except Exception as error:
                raise _cannot_send(pipeline, error) from error
            for module, name in settings.VARIABLES:
                if module in sys.modules:
                    value = getattr(sys.modules[module], name, None)
                    survey.table.add(None, module, ("", name), value)
            survey.add_patches()
            if recording.found_sharing:
                self._unnamed = None
                continue
            survey.table.judge_the_missing()
            earlier = self._unnamed
            if earlier is None or not earlier.add_if_unchanged(recording, survey, modules):
                self._unnamed = UnnamedVariables(recording, survey, modules)
            if not recording.found_sharing:
                return recording, survey
            self._unnamed = None

    def _mark_resets(
        self, recording: Recording, table: VariableTable, functions: list[Any]
    ) -> None:
        """Makes each cache that the trainer resets differ from the last snapshot's.

        The mark comes after the end of the data, where neither pickle nor marshal reads.
        """
        mark = str(next(self._snapshots)).encode()
        for name in resets.names_reset({*recording.blanks, *table.blanks}, functions):
            for key in recording.blanks[name] | table.blanks[name]:
                if (record := recording.records.get(key)) is not None:
                    recording.records[key] = record._replace(data=record.data + mark)
            for module, slot, _ in table.blanks[name]:
                if isinstance(value := table.variables[module].get(slot), Constant):
                    table.variables[module][slot] = Constant(value.marshalled + mark)


def _record_needed(
    recording: Recording, roots: dict[Key, Any], unpicklable: Unpicklable
) -> CodeSurvey:
    """Records the roots and all that their code names. It raises if any of that cannot travel."""
    survey = CodeSurvey(recording, VariableTable(recording, unpicklable))
    for key, root in roots.items():
        recorder.add_omitting(recording, key, root, engine=True)
    survey.follow_code()
    if subclasses := survey.subclasses():
        recorder.add(recording, SUBCLASSES, subclasses)
        survey.follow_code()
    survey.refuse_omissions_in_use()
    return survey


def _rank_for_draws(pipeline: Node) -> int:
    """Each rank makes all of a stream that it shards, and must then draw as the others do."""
    shards_a_stream = any(isinstance(n, Sharding) and not n.output.indexed for n in pipeline.walk())
    rank = None if shards_a_stream else in_step()
    return 0 if rank is None else rank.number


def _culprit(pipeline: Node) -> str:
    for node in pipeline.walk():
        try:
            _record_needed(Recording(RecordCache(), {}), {PLAN: node.with_inputs()}, {})
        except Exception:
            return f"stage {node.name}"
    return "the pipeline"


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


def _cannot_send(pipeline: Node, error: Exception) -> PipelineError:
    return PipelineError(
        f"Something that {_culprit(pipeline)} holds or refers to cannot be pickled, so it cannot "
        f"reach the worker processes: {str(error).rstrip('.')}. Make such an object in each worker "
        'with hr.per_worker(factory), or use prefetch(mode="thread").'
    )
