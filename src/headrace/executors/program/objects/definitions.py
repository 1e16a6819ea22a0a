"""Decides whether a function or class travels by name or by value, and takes it apart."""

import enum
import functools
import io
from pathlib import Path
from types import FunctionType
from typing import Any, cast

from headrace.executors.program.bytecode import names
from headrace.executors.program.bytecode.names import is_class
from headrace.executors.program.objects import finalizers, rebuilding, reducing
from headrace.executors.program.objects.rebuilding import Reduced
from headrace.support import modules, pickling

_FUNCTION_ATTRIBUTES = (
    "__name__",
    "__qualname__",
    "__module__",
    "__defaults__",
    "__kwdefaults__",
    "__dict__",
)
_GIVEN_TO_ALL = "__name__", "__builtins__"
_IS_HEAP_TYPE = 1 << 9
_DISPATCHER = cast(FunctionType, functools.singledispatch(len)).__code__


def travels_by_value(definition: Any) -> bool:
    """True for what no import gives, and for a function with values that may have changed since."""
    if is_class(definition):
        return not names.is_found_by_name(definition) and _can_be_copied(definition)
    if not names.is_found_by_name(definition):
        return True
    if is_dispatcher(definition):
        return reducing.is_own(definition.__wrapped__)
    if type(definition) is not FunctionType or not reducing.is_own(definition):
        return False
    defaults = *(definition.__defaults__ or ()), *(definition.__kwdefaults__ or {}).values()
    cells = set(definition.__code__.co_freevars) - {"__class__"}
    return (
        bool(cells or vars(definition))
        or not reducing.is_constant(defaults)
        or _was_edited(definition)
    )


def _was_edited(function: FunctionType) -> bool:
    """Whether a worker's import might find other code in its file than the trainer runs."""
    try:
        return Path(function.__code__.co_filename).stat().st_mtime > modules.PROGRAM_START
    except OSError:
        return False


def is_dispatcher(value: Any) -> bool:
    """Whether `functools.singledispatch` has made it."""
    return type(value) is FunctionType and value.__code__ is _DISPATCHER


def _can_be_copied(cls: type) -> bool:
    """Types that are built in have no name to be found by, and cannot be copied either."""
    return cls.__module__ != "builtins" and bool(cls.__flags__ & _IS_HEAP_TYPE)


def namespace_of(function: FunctionType) -> str:
    """The name of a function's module. It has a space in it if no import gives those globals."""
    variables = function.__globals__
    name = str(variables.get("__name__"))
    return name if names.module_of(function) else f"{name} at {id(variables):x}"


def variables_read_by(function: FunctionType) -> tuple[str, ...]:
    """The globals that a worker must give a function whose module it does not import."""
    if not reducing.is_own(function):
        return ()
    named, variables = names.names_in(function.__code__).variables, function.__globals__
    if "globals" in named or "eval" in named:
        named = (*named, *(name for name in variables if not name.startswith("_")))
    return tuple(name for name in named if name in variables and name not in _GIVEN_TO_ALL)


def reduce_function(function: FunctionType) -> Reduced:
    if is_dispatcher(function):
        wrapped, registry = vars(function)["__wrapped__"], dict(vars(function)["registry"])
        create = functools.singledispatch, (wrapped,)
        return *create, registry, None, None, rebuilding.fill_dispatcher
    attributes = {name: getattr(function, name) for name in _FUNCTION_ATTRIBUTES}
    cells = function.__closure__ or ()
    module, home = namespace_of(function), names.module_of(function)
    # A lambda of the user's needs no import of its module, which may be one that starts training.
    imported = home is not None and (names.is_library(home) or "<" not in function.__qualname__)
    arguments = (
        reducing.marshalled(function.__code__, function.__code__.co_filename),
        module,
        imported,
    )
    state = attributes, reducing.closure_of(function), module, variables_read_by(function)
    keys = tuple(map(id, cells))
    return rebuilding.function, (*arguments, keys), state, None, None, rebuilding.fill_function


def reduce_class(cls: type) -> Reduced:
    pickling.Pickler(io.BytesIO())  # It makes cloudpickle copy the classes of a spawned script.
    pickling.keep_as_it_is(cls)
    create, arguments, (members, slots), *rest = reducing.cloudpickler.reducer_override(cls)
    members.pop("__slotnames__", None)  # Pickle caches this, which is no change of the program.
    if type(members.get("__del__")) is FunctionType:  # Old copies may outlive this filling.
        members["__del__"] = finalizers.FinalizerGuard(members["__del__"])
    if issubclass(cls, enum.Enum):  # Cloudpickle gives each member its name and value only.
        of_members = {name: attributes_of(each) for name, each in cls.__members__.items()}
        state = rest[-1], (members, slots), of_members
        return create, arguments, state, None, None, rebuilding.fill_enum
    return create, arguments, (members, slots), *rest


def attributes_of(member: enum.Enum) -> dict[str, Any]:
    """The attributes that the user has given a member."""
    return {name: each for name, each in vars(member).items() if not name.endswith("_")}


def reduce_named(definition: Any) -> Any:
    """Reduces what travels by name. Pickle itself can name all but some built-in types."""
    is_odd = is_class(definition) and not names.is_found_by_name(definition)
    return reducing.cloudpickler.reducer_override(definition) if is_odd else NotImplemented


def reduce_by_name(definition: Any) -> Reduced:
    return rebuilding.by_name, (definition.__module__, definition.__qualname__)
