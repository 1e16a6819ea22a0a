"""Settings that no variable shows, since they live in native code, or in the process itself.

Each is read in the trainer if its module is loaded there, and is set in a worker once that has
loaded the module too. To carry another, add a row to `SETTINGS`.
"""

import contextlib
import functools
import os
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from headrace.executors.program.modules import logs

# Workers keep their own values of these, which hide the trainer's GPUs from them.
HIDDEN_GPUS = "CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "JAX_PLATFORMS"

_JAX_OPTIONS = "jax_enable_x64", "jax_default_prng_impl", "jax_threefry_partitionable"

VARIABLES = (
    ("mimetypes", "_db"),
    ("ssl", "_create_default_https_context"),
    ("tempfile", "tempdir"),
    ("urllib.request", "_opener"),
)
"""The standard library's variables that programs set. Its others describe the process."""


class ProcessSetting(NamedTuple):
    module: str
    get: Callable[[Any], Any]
    set: Callable[[Any, Any], object]
    """`get` and `set` take the loaded module as their first argument."""

    is_local: bool = False
    """Whether it means something only on the trainer's machine."""

    is_incidental: bool = False
    """Whether the trainer's imports tend to change it, which is no reason to empty a buffer."""

    after_imports: bool = False
    """Whether a worker's imports would undo it, so that it is set again after each."""


def _by_functions(module: str, getter: str, setter: str) -> ProcessSetting:
    def set_(loaded: Any, value: Any) -> None:
        call = getattr(loaded, setter)
        call(**value) if isinstance(value, dict) else call(value)

    return ProcessSetting(module, lambda loaded: getattr(loaded, getter)(), set_)


_environment_before: dict[str, str] = {}


def _environment(_: Any) -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if name not in HIDDEN_GPUS}


def _changed_environment(_: Any) -> dict[str, str]:
    """What the program has set. The rest describes the trainer's node, and may hold its secrets."""
    first = _first_environment()
    changed = {name: value for name, value in _environment(_).items() if first.get(name) != value}
    return {name: value for name, value in changed.items() if not name.startswith("RAY_")}


@functools.cache
def _first_environment() -> dict[str, str]:
    try:
        entries = os.fsdecode(Path("/proc/self/environ").read_bytes()).split("\0")
    except OSError:
        return dict(os.environ)
    return {name: value for name, _, value in (entry.partition("=") for entry in entries)}


def _set_environment(_: Any, values: dict[str, str]) -> None:
    for name in _environment_before.keys() - values.keys():
        os.environ.pop(name, None)
    os.environ.update(values)
    _environment_before.clear()
    _environment_before.update(values)
    time.tzset()


def _folder(_: Any) -> str | None:
    with contextlib.suppress(FileNotFoundError):
        return str(Path.cwd())
    return None


def _warning_filters(warnings: Any) -> list[Any]:
    """Categories go by name, since a worker should not import a library for its warning's sake."""
    return [
        (*each[:2], each[2].__module__, each[2].__qualname__, *each[3:])
        for each in warnings.filters
    ]


class _CategoryByName(type):
    def __subclasscheck__(cls, other: type) -> bool:
        named = cls.__module__, cls.__qualname__
        return any((base.__module__, base.__qualname__) == named for base in other.__mro__)


def _set_warning_filters(warnings: Any, filters: list[Any]) -> None:
    warnings.resetwarnings()  # which also forgets the warnings that were shown once
    for action, message, module, name, *rest in filters:
        category = getattr(sys.modules["builtins"], name, None) if module == "builtins" else None
        named = {"__module__": module, "__qualname__": name}
        category = category or _CategoryByName(name, (Warning,), named)
        warnings.filters.append((action, message, category, *rest))


def _flags(flags: Any) -> dict[str, Any] | None:
    values = flags.FLAGS
    return {name: values[name].value for name in values} if values.is_parsed() else None


def _set_flags(flags: Any, given: dict[str, Any] | None) -> None:
    values = flags.FLAGS
    for name, value in (given or {}).items():
        if name not in values:  # The script defines it, or a module that is yet to be imported.
            parser, serializer = flags.ArgumentParser(), flags.ArgumentSerializer()
            values[name] = flags.Flag(parser, serializer, name, None, "", allow_override=True)
        values[name].value = value
    if given is not None:
        values.mark_as_parsed()


def _set_pandas_options(pandas: Any, options: dict[str, Any]) -> None:
    sys.modules["pandas._config.config"]._global_config.update(options)


def _autocast(torch: Any) -> Any:
    """The dtype of autocast on the CPU, if that is on."""
    if hasattr(torch, "get_autocast_dtype"):
        return torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else None
    return torch.get_autocast_cpu_dtype() if torch.is_autocast_cpu_enabled() else None


def _set_autocast(torch: Any, dtype: Any) -> None:
    if dtype != _autocast(torch):
        # Its cache would keep a cast of weights that a later epoch has changed.
        torch.autocast("cpu", dtype or torch.bfloat16, dtype is not None, False).__enter__()


SETTINGS = {
    "the environment": ProcessSetting(
        "os", _environment, _set_environment, is_local=True, is_incidental=True
    ),
    "the environment's changes": ProcessSetting(
        "os", _changed_environment, _set_environment, is_incidental=True
    ),
    "the working folder": ProcessSetting(
        "os", _folder, lambda _, to: os.chdir(to or "."), is_local=True
    ),
    "sys.path": ProcessSetting(
        "sys",
        lambda _: list(map(str, sys.path)),
        lambda _, path: sys.path.__setitem__(slice(None), path),
        is_local=True,
        is_incidental=True,
    ),
    "sys.argv": ProcessSetting(
        "sys", lambda _: sys.argv, lambda _, argv: setattr(sys, "argv", argv)
    ),
    "the recursion limit": _by_functions("sys", "getrecursionlimit", "setrecursionlimit"),
    "the longest integer": _by_functions("sys", "get_int_max_str_digits", "set_int_max_str_digits"),
    "the sockets' timeout": _by_functions("socket", "getdefaulttimeout", "setdefaulttimeout"),
    "the longest CSV field": _by_functions("csv", "field_size_limit", "field_size_limit"),
    "the decimal context": ProcessSetting(
        "decimal",
        lambda d: {name: getattr(d.getcontext(), name) for name in ("prec", "rounding")},
        lambda d, values: d.setcontext(d.Context(**values)),
    ),
    "the locale": ProcessSetting(
        "locale",
        lambda locale: locale.setlocale(locale.LC_ALL),
        lambda locale, name: locale.setlocale(locale.LC_ALL, name),
        is_local=True,
    ),
    "the warning filters": ProcessSetting(
        "warnings", _warning_filters, _set_warning_filters, is_incidental=True
    ),
    "logging": ProcessSetting(
        "logging", logs.configuration, logs.configure, is_incidental=True, after_imports=True
    ),
    "NumPy's error handling": _by_functions("numpy", "geterr", "seterr"),
    "NumPy's print options": _by_functions("numpy", "get_printoptions", "set_printoptions"),
    "torch's default dtype": _by_functions("torch", "get_default_dtype", "set_default_dtype"),
    "torch's gradient mode": _by_functions("torch", "is_grad_enabled", "set_grad_enabled"),
    "torch's autocast": ProcessSetting("torch", _autocast, _set_autocast),
    "JAX's options": ProcessSetting(
        "jax",
        lambda jax: {name: getattr(jax.config, name) for name in _JAX_OPTIONS},
        lambda jax, options: [jax.config.update(*each) for each in options.items()],
    ),
    "pandas' options": ProcessSetting(
        "pandas",
        lambda _: sys.modules["pandas._config.config"]._global_config,
        _set_pandas_options,
    ),
    "absl's flags": ProcessSetting(
        "absl.flags", _flags, _set_flags, is_incidental=True, after_imports=True
    ),
}


def of_this_process(*, remote: bool) -> dict[str, Any]:
    """`remote` is for workers that may be on other machines."""
    found = {}
    for name, setting in SETTINGS.items():
        is_for_them = not setting.is_local if remote else setting.get is not _changed_environment
        if is_for_them and (module := sys.modules.get(setting.module)) is not None:
            found[name] = setting.get(module)
    return found
