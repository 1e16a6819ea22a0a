"""A stage as one line of text, by which a saved state knows its pipeline."""

import json
from typing import Any

import numpy as np

from headrace.graph.node import Node


def describe(node: Node, **more: Any) -> str:
    """Functions and their names are left out, as they may change between a save and a restore."""
    arguments = {**node.arguments(), **more}
    listed = ", ".join(f"{name}={json.dumps(_plain(each))}" for name, each in arguments.items())
    return f"{node.name.partition('(')[0]}({listed})"


def _plain(value: Any) -> Any:
    if isinstance(value, np.generic):
        value = value.item()
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, bytes):
        return value.decode("latin-1")
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    if isinstance(value, dict):
        return {str(_plain(key)): _plain(each) for key, each in value.items()}
    return type(value).__name__
