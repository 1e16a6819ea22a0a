"""In a worker: gives a module, and its classes, the values that the trainer has."""

import enum
import marshal
from collections.abc import Callable
from types import ModuleType
from typing import Any, NoReturn

from headrace.executors.program.manifest import (
    Constant,
    InRecord,
    Key,
    Parts,
    Slot,
    Value,
    kind_of,
    records_in,
)
from headrace.support.errors import PipelineError

ABSENT: Any = object()


def item_named(key: str) -> str:
    """The name of a slot that is an item, and no attribute."""
    return f"[{key}]"


def value_in(owner: Any, name: str) -> Any:
    """A class's methods come unbound, so that they can be set again."""
    try:
        if name.startswith("["):
            return owner.get(name[1:-1], ABSENT)
        if isinstance(owner, enum.EnumType) and name in owner.__members__:
            return owner.__members__[name]
        return vars(owner)[name] if isinstance(owner, type) else getattr(owner, name)
    except Exception:  # A library's object may run any code for this.
        return ABSENT


class NotCarried:
    """Stands where the worker's own value would be wrong. Any use of it raises."""

    def __init__(self, what: str, reason: str) -> None:
        vars(self)["_message"] = (
            f"The pipeline uses {what} and that cannot reach the workers: {reason.rstrip('.')}. "
            'Make it in each worker with hr.per_worker(factory), or use prefetch(mode="thread").'
        )

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise PipelineError(vars(self)["_message"])

    __getattr__ = __setattr__ = __call__ = __getitem__ = __setitem__ = __contains__ = _refuse
    __iter__ = __len__ = __bool__ = __enter__ = __exit__ = __str__ = __array__ = _refuse


class ModuleVariables:
    """Sets a variable only when the trainer's has changed, so the worker's own edits last."""

    def __init__(self, namespace: dict[str, Any], load: Callable[[Key], Any]) -> None:
        self.namespace = namespace
        self._load = load
        self._given: dict[Slot, Value | None] = {}
        self._imported: dict[Slot, Any] = {}
        """What the import had made, for when the trainer puts that back."""

    def slots(self) -> list[Slot]:
        return list(self._given)

    def forget(self, stale: set[Key]) -> None:
        for slot, value in self._given.items():
            if not stale.isdisjoint(records_in(value)):
                self._given[slot] = None

    def set_all(self, values: dict[Slot, Value]) -> None:
        for slot in self._given.keys() - values.keys():
            del self._given[slot]
            if (imported := self._imported.pop(slot, ABSENT)) is not ABSENT:
                self._assign(slot, imported)
        for slot, value in values.items() if self._given != values else ():
            self.set(slot, value)

    def borrow(self, slot: Slot, module: ModuleType) -> None:
        self._given[slot] = None
        if slot[1] in vars(module):
            self.namespace[slot[1]] = vars(module)[slot[1]]

    def set(self, slot: Slot, value: Value, *, strict: bool = False) -> None:
        """Unless `strict`, a value that fails to load raises only when it is used."""
        if self._given.get(slot) == value:
            return
        is_first = slot not in self._given
        self._given[slot] = value
        owner = self._owner(slot)
        if owner is ABSENT:
            return
        own = self.namespace.get(slot[1], ABSENT) if owner is None else value_in(owner, slot[1])
        name = ".".join(filter(None, (self.namespace["__name__"], *slot)))
        try:
            new = self._resolved(name, value, own, strict)
        except BaseException:
            self._given[slot] = None
            raise
        if is_first and (callable(own) or type(new) is NotCarried):
            self._imported[slot] = own
        if new is not own:
            self._assign(slot, new)

    def _resolved(self, name: str, value: Value, own: Any, strict: bool) -> Any:
        if isinstance(value, Constant):
            loaded = marshal.loads(value.marshalled)
            return own if type(own) is type(loaded) and repr(own) == repr(loaded) else loaded
        if isinstance(value, InRecord):
            try:
                loaded = self._load(value.key)
            except Exception as error:
                if strict:
                    raise
                return NotCarried(f"{name},", repr(error))
            return _merged(own, loaded) if value.merged else loaded
        if isinstance(value, Parts) and kind_of(own).split()[0] == value.whole.kind.split()[0]:
            parts = own if isinstance(own, dict) else object.__getattribute__(own, "__dict__")
            for key, part in value.parts.items():
                new = self._resolved(f"{name}.{key}", part, parts.get(key, ABSENT), strict)
                if new is not ABSENT:
                    parts[key] = new
            return own
        missing = value.whole if isinstance(value, Parts) else value
        is_like = kind_of(own) == missing.kind and not missing.replaced
        if is_like or missing.made_on_demand:
            return ABSENT if type(own) is NotCarried else own
        return NotCarried(f"{name}, which in the trainer is a {missing.kind},", missing.reason)

    def _owner(self, slot: Slot) -> Any:
        """The class or object that has the variable, or None for the module itself."""
        owner = None
        for name in filter(None, slot[0].split(".")):
            owner = self.namespace.get(name) if owner is None else value_in(owner, name)
            if owner is None or owner is ABSENT or type(owner) is NotCarried:
                return ABSENT
        return owner

    def _assign(self, slot: Slot, value: Any) -> None:
        owner = self._owner(slot)
        if value is ABSENT or owner is ABSENT:
            return
        if owner is None:
            self.namespace[slot[1]] = value
        elif slot[1].startswith("["):
            owner[slot[1][1:-1]] = value
        else:
            setattr(owner, slot[1], value)


def _merged(own: Any, registry: Any) -> Any:
    if type(own) is not type(registry):
        return registry
    if type(own) is list:
        own[:] = [*registry, *(each for each in own if each not in registry)]
    else:
        own.update(registry)
    return own
