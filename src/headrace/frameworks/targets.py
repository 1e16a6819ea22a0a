"""Which placement `prefetch(to=...)` asks for."""

from __future__ import annotations

import sys
from typing import Any

from headrace.core.arguments import type_name
from headrace.frameworks.placement import Placement


def placement_for(to: Any) -> Placement:
    torch, jax = sys.modules.get("torch"), sys.modules.get("jax")
    name = to if isinstance(to, str) else None
    if name == "torch" or (torch and isinstance(to, torch.device)):
        from headrace.frameworks.to_torch import torch_placement

        return torch_placement(None if name else to)
    if name == "jax" or (jax and isinstance(to, jax.Device | jax.sharding.Sharding)):
        from headrace.frameworks.to_jax import JaxPlacement

        return JaxPlacement(None if name else to)
    expected = (
        'Expected "torch", "jax", a torch.device, a jax.Device or a jax.sharding.Sharding as '
        "prefetch's to, but got"
    )
    if name is None:
        raise TypeError(f"{expected} {type_name(to)}.")
    fix = "For NumPy arrays leave it out, and for TensorFlow use hr.as_tf_dataset(loader)."
    if name.partition(":")[0] in ("cpu", "cuda", "mps", "xpu"):
        fix = f"Write to=torch.device({name!r})."
    raise ValueError(f"{expected} {name!r}. {fix}")
