"""What `Loader.stats()` returns."""

from __future__ import annotations

import dataclasses

from headrace.core.arguments import format_bytes


@dataclasses.dataclass(frozen=True, kw_only=True)
class Stats:
    """A loader at one moment. It prints as a table."""

    buffered_elements: int
    """Finished and not yet taken."""

    buffered_bytes: int
    size_limit: int | None
    memory_limit: int
    buffer_state: str
    """Whether the buffer is filling, and if not, why not."""

    taken_elements: int
    """In this epoch."""

    wait_seconds: float
    """How long the consumer has waited for elements, over all epochs."""

    skipped: int
    """Failed elements that `skip_errors` has dropped, over all epochs."""

    workers: int
    worker_pids: tuple[int, ...]
    """Empty unless the workers are processes."""

    def __str__(self) -> str:
        size = "" if self.size_limit is None else f" of at most {self.size_limit:,}"
        memory = f"{format_bytes(self.buffered_bytes)} of at most {format_bytes(self.memory_limit)}"
        rows = {
            "buffered elements": f"{self.buffered_elements:,}{size}",
            "buffered bytes": memory,
            "taken this epoch": f"{self.taken_elements:,}",
            "waited": f"{self.wait_seconds:.3f} s",
            "skipped": f"{self.skipped:,}",
            "workers": str(self.workers),
        }
        return "\n".join(
            [*(f"{name:<19}{value}" for name, value in rows.items()), self.buffer_state]
        )
