"""The call that loads a dataset, both to make and to print."""

from typing import Any

import headrace as hr

_WIDTH = 96


def load(function: str, *arguments: Any, **options: Any) -> tuple[Any, str]:
    return getattr(hr, function)(*arguments, **options), call_text(function, *arguments, **options)


def call_text(function: str, *arguments: Any, **options: Any) -> str:
    """One statement. If it is long, each item of its dicts and lists has a line."""

    def text(*, spread: bool) -> str:
        parts = [literal(each, spread=spread) for each in arguments]
        parts += [f"{name}={literal(each, spread=spread)}" for name, each in options.items()]
        return f"dataset = hr.{function}({', '.join(parts)})"

    return text(spread=len(text(spread=False)) > _WIDTH)


def literal(value: Any, *, spread: bool = False) -> str:
    if isinstance(value, hr.Feature):
        return f'hr.Feature("{value.dtype}"{f", {value.shape}" if value.shape else ""})'
    if isinstance(value, str):  # repr escapes all that is not printable
        return repr(value) if '"' in value else f'"{repr(value)[1:-1]}"'
    if isinstance(value, dict):
        items, ends = [f"{literal(key)}: {literal(each)}" for key, each in value.items()], "{}"
    elif isinstance(value, list):
        items, ends = list(map(literal, value)), "[]"
    else:
        return repr(value)
    body = "\n" + "".join(f"    {item},\n" for item in items) if spread else ", ".join(items)
    return f"{ends[0]}{body}{ends[1]}"
