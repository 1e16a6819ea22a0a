"""Digests of all that a pipeline's output is made from: stages, code, captured values and files.

Your own code is followed through the globals, closures and classes that it names. An installed
library counts by its name and version. Other objects count by what pickle would save of them.
A difference that does not matter costs a rebuild, and one that is missed serves stale data, so
in doubt a value is taken in.

Our own classes count by their tags, and stages by their revisions. Users keep caches across
releases, so the bytes that are hashed for an unchanged pipeline must never change.
"""

import copyreg
import dis
import enum
import functools
import hashlib
import marshal
import sys
import types
from collections.abc import Iterable, Iterator
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from headrace.cache.named_files import data_files_among, files_named_in, is_collection
from headrace.cache.revisions import revised
from headrace.graph.context.shared import Shared
from headrace.graph.interfaces import UserSource
from headrace.graph.node import Node
from headrace.support.modules import is_installed, is_library_file, usual_name
from headrace.support.system.file_version import FileVersion, mapped_at
from headrace.support.tags import fields_of, tag_of

_ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes})
_PLAIN_MARSHAL = 2  # later versions also record which equal values are one object
_BYTES_AT_ONCE = 2**24
_MANY_ENTRIES = 64

_NOT_IN_OUTPUT = "local_cache", "local_cache_size"
"""Options whose defaults must not count, or a pipeline that holds a reader would lose its cache."""


class Fingerprint(NamedTuple):
    files: str
    code: str
    """The digest of everything but the files."""

    classes: list[type]
    """All that were met."""


class _Unrelated(list[Any]):
    """Values that one function happens to use. They hash as a list, but are no collection."""


class _NamedFiles:
    """The files that values name, beyond those whose version a stage has given itself."""

    def __init__(self) -> None:
        self.given: set[str] = set()
        self._found: set[FileVersion] = set()
        self._within: int | None = None

    def look_at(self, value: Any, height: int) -> None:
        """`height` is that of the walk's stack, by which it tells when a collection has ended."""
        if self._within is not None and height >= self._within:
            return
        self._within = None
        if isinstance(value, UserSource) and type(items := value.dataset) is tuple:
            self._found.update(files_named_in(items))  # however few, a source's are a collection
        elif is_collection(value):
            self._found.update(files_named_in(value))
            if len(value) > _MANY_ENTRIES:  # to look into each again would be slow
                self._within = height
        if type(value) in (dict, tuple, list, _Unrelated) and len(value) <= _MANY_ENTRIES:
            self._found.update(data_files_among(value.values() if type(value) is dict else value))

    def others(self) -> list[FileVersion]:
        return sorted(file for file in self._found if file.path not in self.given)


def fingerprint(root: object) -> Fingerprint:
    files, code = hashlib.sha256(), hashlib.sha256()
    met: dict[int, tuple[int, object]] = {}  # it keeps each value alive, and so its id unique
    named, waiting = _NamedFiles(), [root]
    while waiting:
        value = waiting.pop()
        kind = type(value)
        if kind in _ATOMS:
            code.update(marshal.dumps(value, _PLAIN_MARSHAL))  # type: ignore[arg-type]
        elif isinstance(value, FileVersion):
            files.update(ascii(tuple(value)).encode())
            named.given.add(value.path)
        elif id(value) in met:
            code.update(b"@%d;" % met[id(value)][0])
        else:
            if kind not in (tuple, frozenset, types.CodeType):
                met[id(value)] = len(met), value
            named.look_at(value, len(waiting))
            parts = _parts(value)
            code.update(b"(%d;" % len(parts))
            waiting += reversed(parts)
    for file in named.others():
        files.update(ascii(tuple(file)).encode())
    classes = [value for _, value in met.values() if isinstance(value, type)]
    return Fingerprint(files.hexdigest(), code.hexdigest(), classes)


def _parts(value: Any) -> list[Any]:
    kind = type(value)
    if kind is tuple or kind is list or kind is _Unrelated:
        return ["tuple" if kind is tuple else "list", *_together(value)]
    if kind is dict or kind is types.MappingProxyType:
        return ["dict", *_together(value), *_together(value.values())]
    if kind is set or kind is frozenset:
        return ["set", *_together(sorted(value, key=_rank))]
    if kind is np.ndarray or kind is np.memmap:
        return _of_array(value)
    if kind is types.FunctionType:
        return _of_function(value)
    if kind is types.CodeType:
        names = value.co_names, value.co_varnames, value.co_argcount
        return [value.co_code, value.co_exceptiontable, value.co_consts, names]
    if isinstance(value, types.ModuleType):
        return _library_name(value.__name__, "")
    if isinstance(value, type):
        return _of_class(value)
    if isinstance(value, property):
        return [value.fget, value.fset]
    if isinstance(value, functools.cached_property):
        return [value.func]
    if isinstance(value, staticmethod | classmethod):
        return [value.__func__]
    if isinstance(value, Shared):
        return [value.get()]
    if isinstance(value, Node):
        return [kind, value.made_from(), *revised([value.name.partition("(")[0]])]
    if hasattr(kind, "made_from") and any(map(_is_ours, kind.__mro__)):
        return [kind, value.made_from()]
    if (fields := fields_of(value)) is not None:
        return [kind, *_as_reduced(kind, fields)]
    if kind is types.MethodType and (tag := tag_of(value.__func__)):
        return [kind, getattr, (value.__self__, tag.name)]
    try:
        return [kind, *_of_object(value)]
    except Exception:  # a handle, such as a lock or a connection
        is_yours = not is_installed(sys.modules.get(kind.__module__))
        return [kind, getattr(value, "__dict__", None) if is_yours else None]


def _together(values: Iterable[Any]) -> list[Any]:
    items = list(values)
    return (
        [marshal.dumps(items, _PLAIN_MARSHAL)] if set(map(type, items)) <= _ATOMS else [0, *items]
    )


def _rank(member: Any) -> str:
    """An order for a set that is the same in every process."""
    if type(member) is tuple:
        return ",".join(map(_rank, member))
    if type(member) in _ATOMS or isinstance(member, enum.Enum | np.generic | Path):
        return ascii(member)
    return type(member).__name__


def _of_array(array: Any) -> list[Any]:
    dtype = array.dtype
    head = [f"array {dtype if dtype.names else dtype.str} {array.shape}"]
    whole, offset = mapped_at(array) or (None, 0)
    if whole is not None and whole.mode == "r":
        return [*head, offset, array.strides, FileVersion.of(whole.filename)]
    if dtype.hasobject:
        return [*head, array.tolist()]
    if array.nbytes < _BYTES_AT_ONCE:
        return [*head, array.tobytes()]
    digest, rows = hashlib.sha256(), np.atleast_1d(array)
    step = max(1, _BYTES_AT_ONCE // rows[:1].nbytes)
    for start in range(0, len(rows), step):
        digest.update(np.ascontiguousarray(rows[start : start + step]).view(np.uint8).data)
    return [*head, digest.digest()]


def _of_object(value: Any) -> list[Any]:
    if hasattr(type(value), "__dlpack__") and hasattr(value, "detach"):
        value = value.detach().cpu()  # a tensor's pickle holds the address of its memory
        return [str(value.dtype), (value.float() if value.dtype.itemsize == 2 else value).numpy()]
    reduce = copyreg.dispatch_table.get(type(value))
    reduced = reduce(value) if reduce else value.__reduce_ex__(4)
    if isinstance(reduced, str):
        return [reduced, getattr(value, "__wrapped__", None)]
    return [*reduced[:3], *(list(items or ()) for items in reduced[3:5])]


def _as_reduced(kind: type, fields: dict[str, Any]) -> list[Any]:
    """What `_of_object` would give for an instance that had only these fields."""
    create = vars(copyreg)["__newobj__"]
    if issubclass(kind, tuple):
        return [create, (kind, *fields.values()), None, [], []]
    return [create, (kind,), fields, [], []]


def _of_class(cls: type) -> list[Any]:
    if tag := tag_of(cls):
        module, _, name = f"headrace.{tag.name}".rpartition(".")
        return [module, name, None, *revised([tag.reader])]
    if is_installed(sys.modules.get(cls.__module__)):
        return _library_name(cls.__module__, cls.__qualname__)
    members = {
        name: member
        for name, member in vars(cls).items()
        if isinstance(member, types.FunctionType) or not name.startswith(("__", "_abc_"))
    }
    # From Python 3.14 on, this leads to all that is left out above, such as the module's name.
    members.pop("__annotate_func__", None)
    return [cls.__qualname__, cls.__bases__, members]


def _of_function(fn: types.FunctionType) -> list[Any]:
    cells = _Unrelated()
    for cell in fn.__closure__ or ():
        try:
            cells.append(cell.cell_contents)
        except ValueError:
            cells.append(None)  # it has no value yet
    parts = [fn.__defaults__, fn.__kwdefaults__, cells]
    if _is_ours(fn):
        name = tag.name if (tag := tag_of(fn)) else fn.__qualname__
        if defaults := fn.__kwdefaults__:
            parts[1] = {key: each for key, each in defaults.items() if key not in _NOT_IN_OUTPUT}
        return [*parts, name, *revised([name])]
    if is_library_file(fn.__code__.co_filename):
        return [*parts, fn.__code__, *_library_name(fn.__module__ or "", fn.__qualname__)]
    steps = list(_instructions(fn.__code__))
    names = dict.fromkeys(s.argval for s in steps if s.opname in ("LOAD_GLOBAL", "LOAD_NAME"))
    used = {name: fn.__globals__[name] for name in names if name in fn.__globals__}
    attributes = dict.fromkeys(s.argval for s in steps if s.opname in ("LOAD_ATTR", "LOAD_METHOD"))
    imported = _imported(steps, fn.__globals__.get("__package__"))
    reached = _in_own_modules([*used.values(), *cells], attributes)
    sources = list(map(_own_source, imported))
    # A function may call a reader itself, as `lambda path: hr.parquet(path)` does.
    called = revised([*attributes, *(name.removeprefix("headrace.") for name in imported)])
    return [*parts, fn.__code__, vars(fn), used, reached, sources, *called]


def _imported(steps: list[dis.Instruction], package: str | None) -> list[str]:
    """The full names of what may be modules that these steps import."""
    names, module = [], ""
    for step in steps:
        if step.opname == "IMPORT_NAME":
            names.append(module := step.argval)
        elif step.opname == "IMPORT_FROM":
            names.append(f"{module}.{step.argval}".lstrip("."))
    return [name for name in names if name] + [f"{package}.{n}" for n in names if n and package]


def _instructions(code: types.CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _instructions(constant)


def _in_own_modules(values: list[Any], attributes: Iterable[str]) -> list[Any]:
    """What `helpers.text.clean` stands for, in a function that has `helpers` among `values`."""
    reached = _Unrelated()
    seen = set()
    while values:
        module = values.pop()
        if isinstance(module, types.ModuleType) and not (module in seen or is_installed(module)):
            seen.add(module)
            found = [vars(module)[name] for name in attributes if name in vars(module)]
            reached += found
            values += found
    return reached


def _own_source(name: str) -> bytes | None:
    """The text of a module of yours that a function imports. Finding it imports nothing."""
    spec, folders = None, None
    for part in name.split("."):
        spec = PathFinder.find_spec(part, folders)
        if spec is None:
            return None
        folders = list(spec.submodule_search_locations or ())
    if spec is None or spec.origin is None or is_library_file(spec.origin):
        return None
    return Path(spec.origin).read_bytes() if Path(spec.origin).is_file() else None


def _library_name(module: str, name: str) -> list[Any]:
    package = sys.modules.get(module.partition(".")[0])
    version = vars(package).get("__version__") if package else None
    return [usual_name(module), name, version if isinstance(version, str) else None]


def _is_ours(definition: Any) -> bool:
    return str(definition.__module__).partition(".")[0] == "headrace"
