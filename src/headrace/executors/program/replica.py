"""A worker's copy of the program, which it brings up to date with each shipment.

An update drops the objects whose records have changed, and all that hold those. Every other object
stays, with whatever state it has gained in the worker. Records are opened at first need.

A module gets its variables once its import, and any import around that, has finished. Until then
the module is half made, and may still be registering things.
"""

import builtins
import importlib
import io
import operator
import pickle
import sys
import threading
from collections import defaultdict
from collections.abc import Callable
from types import CellType
from typing import Any

import numpy as np

from headrace.executors.program.counters import WorkerCounters
from headrace.executors.program.draws.branching import GeneratorStreams
from headrace.executors.program.manifest import (
    PLAN,
    SUBCLASSES,
    Constant,
    InRecord,
    Key,
    Manifest,
    Shipment,
    Slot,
    program_key,
    reachable,
)
from headrace.executors.program.modules import constants, imports, variables
from headrace.executors.program.modules.settings import SETTINGS
from headrace.executors.program.objects import classes, rebuilding
from headrace.support import pickling
from headrace.support.system.memory_file import MemoryFile

_UNSET = object()


class Replica:
    """A process has one. `in_pool` is true in a worker, and false in the coordinator."""

    def __init__(self, *, in_pool: bool) -> None:
        self.draws = GeneratorStreams(in_pool=in_pool)
        self._counters = WorkerCounters()
        self._manifest: Manifest | None = None
        self._written: dict[bytes, Manifest] = {}
        self._files: dict[bytes, MemoryFile] = {}
        self._views: dict[bytes, np.ndarray[Any, Any]] = {}
        self._objects: dict[Key, Any] = {}
        self._cells: dict[Key, CellType] = {}
        self._modules: dict[str, variables.ModuleVariables] = {}
        self._private: dict[str, variables.ModuleVariables] = {}
        """The globals of functions whose module is a script, or is not imported."""

        self._constants: dict[str, bytes] = {}
        self._settings: dict[str, bytes] = {}

    @property
    def manifest(self) -> Manifest:
        assert self._manifest is not None
        return self._manifest

    def update(self, shipment: Shipment, files: dict[bytes, MemoryFile]) -> None:
        token = shipment.manifest
        if token not in self._written:
            self._written = {token: pickle.loads(files[token].view().data)}
        before, written = self._manifest, self._written[token]
        manifest = written._replace(records=written.records | shipment.changes)
        # Arrays that are rebuilt get a new mapping, which has none of this worker's edits.
        self._manifest, self._files, self._views = manifest, files, {}
        rebuilding.source, classes.load_class = self, self._class_of
        stale = set() if before is None else _stale(before, manifest)
        for key, times_cleared in before.memos.items() if before else ():
            if key in self._objects and (key in stale or manifest.memos.get(key) != times_cleared):
                self._objects[key].cache_clear()
        dropped = {key: self._objects.pop(key, None) for key in stale}
        self.draws.update(manifest, dropped)
        self._counters.update(manifest.counters, dropped)
        del dropped  # Their replacements need the memory.
        imports.watch(manifest.origins, self._after_import, self.draws.around_import)
        for each in (*self._modules.values(), *self._private.values()):
            each.forget(stale)
        self._after_import(imports.finished())
        for name, each in list(self._private.items()):
            self._provide(each, name, each.slots())
        for name in manifest.plugins:
            importlib.import_module(name)
        if SUBCLASSES in manifest.records:
            self.value(SUBCLASSES)

    def _after_import(self, modules: list[str]) -> None:
        manifest = self.manifest
        for name, data in manifest.settings.items():
            setting = SETTINGS[name]
            is_due = setting.after_imports or self._settings.get(name) != data
            if is_due and (setting.module in modules or imports.is_finished(setting.module)):
                self._settings[name] = data
                setting.set(sys.modules[setting.module], pickle.loads(data))
        for name in modules:
            given, before = manifest.library_constants.get(name), self._constants.get(name)
            if given is not None and given != before and name in sys.modules:
                self._constants[name] = given
                constants.apply(sys.modules[name], given, before)
        for name in modules:
            if (name in manifest.variables or name in self._modules) and name in sys.modules:
                if name not in self._modules:
                    self._modules[name] = variables.ModuleVariables(
                        vars(sys.modules[name]), self.value
                    )
                self._modules[name].set_all(manifest.variables.get(name, {}))

    def _class_of(self, token: int) -> type:
        found: type = self.value(self.manifest.classes[token])
        return found

    # Records call the methods below as they are unpickled. See `rebuilding.RecordSource`.

    def value(self, key: Key) -> Any:
        """The record's object. It is known before it is filled, so records may form cycles."""
        made = self._objects.get(key, _UNSET)
        if made is not _UNSET:
            return made
        unpickler = _RecordUnpickler(self, key)
        create, arguments = unpickler.load()
        if key in self._objects:  # An import that this has set off needed it too.
            return self._objects[key]
        made = self._objects[key] = create(*arguments)
        try:
            if isinstance(made, type) and key in self.manifest.classes.values():
                self._register(key, made)
            _fill(made, *unpickler.load())
        except BaseException:
            self._objects.pop(key, None)
            raise
        self.draws.adopt(key, made)
        self._counters.adopt(key, made)
        return made

    def _register(self, key: Key, cls: type) -> None:
        pickling.keep_as_it_is(cls)
        for token, each in self.manifest.classes.items():
            if each == key:
                classes.register(token, cls)

    def blob(self, key: Key) -> np.ndarray[Any, Any]:
        token, offset, size = self.manifest.blobs[key]
        if token not in self._views:
            self._views[token] = self._files[token].view()
        return self._views[token][offset : offset + size]

    def file(self, token: bytes) -> MemoryFile:
        return self._files[token]

    def cell(self, key: Key) -> CellType:
        return self._cells.setdefault(key, CellType())

    def globals_of(self, module: str, *, imported: bool) -> dict[str, Any]:
        """The module's own variables, or a private dict if the worker does not import it."""
        if imported or (module in sys.modules and module not in self._private):
            return vars(importlib.import_module(module))
        if module not in self._private:
            name = module.partition(" ")[0]
            package = name.rpartition(".")[0]
            known = {"__name__": name, "__package__": package, "__builtins__": vars(builtins)}
            self._private[module] = variables.ModuleVariables(known, self.value)
        return self._private[module].namespace

    def provide(self, namespace: dict[str, Any], module: str, names: tuple[str, ...]) -> None:
        """Gives a private dict of globals the variables that a function reads."""
        private = self._private.get(module)
        if private is not None and private.namespace is namespace:
            slots = [("", name) for name in names]
            if ("", "hash") in self.manifest.variables.get(module, {}):
                slots.append(("", "hash"))
            self._provide(private, module, slots)

    def _provide(self, private: variables.ModuleVariables, module: str, slots: list[Slot]) -> None:
        values = self.manifest.variables.get(module, {})
        is_importable = " " not in module  # See `definitions.namespace_of`.
        for slot in slots:
            value = values.get(slot)
            if isinstance(value, Constant | InRecord) or (value is not None and not is_importable):
                private.set(slot, value, strict=not is_importable)
            elif is_importable:  # Only the import can make it.
                private.borrow(slot, importlib.import_module(module))


class Unopened:
    """Opens a shipment at first need, and from then on gives the same values or the same error."""

    def __init__(
        self, replica: Replica, shipment: Shipment, files: Callable[[], dict[bytes, MemoryFile]]
    ) -> None:
        self._replica, self._shipment, self._files = replica, shipment, files
        self._lock = threading.RLock()
        self._outcome: tuple[list[Any], Exception | None] | None = None

    def plan(self) -> Any:
        return self._open([PLAN])[0]

    def programs(self) -> list[Any]:
        return self._open([program_key(number) for number in range(self._shipment.segments)])

    def _open(self, keys: list[Any]) -> list[Any]:
        with self._lock:
            if self._outcome is None:
                try:
                    self._replica.update(self._shipment, self._files())
                    self._outcome = list(map(self._replica.value, keys)), None
                except Exception as error:
                    error.add_note("Raised while a worker process loaded the pipeline's functions.")
                    self._outcome = [], error
        values, failure = self._outcome
        if failure is not None:
            raise failure
        return values


class _RecordUnpickler(pickle.Unpickler):
    def __init__(self, replica: Replica, key: Key) -> None:
        self._record = replica.manifest.records[key]
        super().__init__(io.BytesIO(self._record.data))
        self._replica = replica
        self._bulk: tuple[Any, ...] | None = None

    def persistent_load(self, reference: Any) -> Any:
        """A tuple describes a buffer, a list has an index into the bulk, and all else is a key."""
        if type(reference) is tuple:
            return rebuilding.array(*reference)
        if type(reference) is not list:
            return self._replica.value(reference)
        if self._bulk is None:
            self._bulk = pickle.loads(self._replica.blob(self._record.bulk).data)
        return self._bulk[reference[0]]


def _fill(made: Any, state: Any, items: list[Any], pairs: list[Any], fill: Any) -> None:
    """Fills an object in the order in which pickle would."""
    for item in items:
        made.append(item)
    for pair in pairs:
        operator.setitem(made, *pair)
    if state is not None:
        (fill or rebuilding.set_state)(made, state)


def _stale(before: Manifest, now: Manifest) -> set[Key]:
    """The keys of the records that have changed or gone, and of all that hold those."""
    changed = [key for key, record in before.records.items() if now.records.get(key) != record]
    holders: defaultdict[Key, list[Key]] = defaultdict(list)
    for key, record in before.records.items():
        for held in record.holds:
            holders[held].append(key)
    return reachable(changed, holders)
