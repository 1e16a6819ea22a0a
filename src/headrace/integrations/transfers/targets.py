"""Which transfer `prefetch(to=...)` asks for."""

import sys
from typing import Any

from headrace.api.loading.device_transfer import DeviceTransfer
from headrace.support.arguments import type_name

_TORCH_DEVICES = "cpu", "cuda", "meta", "mps", "xpu"


def transfer_for(to: Any) -> DeviceTransfer:
    torch, jax = sys.modules.get("torch"), sys.modules.get("jax")
    name = to if isinstance(to, str) else ""
    is_device = name.partition(":")[0] in _TORCH_DEVICES or (torch and isinstance(to, torch.device))
    if name in ("torch", "pinned") or is_device:
        from headrace.integrations.transfers import torch_tensors

        if name == "pinned":
            return torch_tensors.ToPinned()
        device = torch_tensors.device_named(name) if name and is_device else to
        return torch_tensors.torch_transfer(device if is_device else None)
    if name == "jax" or (jax and isinstance(to, jax.Device | jax.sharding.Sharding)):
        from headrace.integrations.transfers.jax import JaxTransfer

        return JaxTransfer(None if name else to)
    expected = (
        'Expected "torch", "pinned", "jax", a torch.device or its name, a jax.Device or a '
        "jax.sharding.Sharding as prefetch's to, but got"
    )
    if not isinstance(to, str):
        raise TypeError(f"{expected} {type_name(to)}.")
    raise ValueError(
        f"{expected} {name!r}. For NumPy arrays leave it out, and for TensorFlow use "
        "hr.as_tf_dataset(loader)."
    )
