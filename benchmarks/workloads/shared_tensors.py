"""Lets a worker of torch's `DataLoader` build its batch where the trainer reads it."""

import math
from typing import Any


def shared_pixels(*shape: int) -> Any:
    """An uninitialised uint8 tensor in shared memory, which is sent with no copy."""
    import torch

    storage = torch.UntypedStorage._new_shared(math.prod(shape))
    return torch.empty(0, dtype=torch.uint8).set_(storage).view(shape)
