"""What is known of one dataset."""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any

from headrace.cli.outcome import message_of
from headrace.support.errors import HeadraceError

MOST_FAULTS = 20

Shape = tuple[int | None, ...]


@dataclasses.dataclass
class FieldSummary:
    path: str
    dtype: str
    shape: Shape
    sample: str = ""
    """Its first value, in a few words."""

    note: str = ""


@dataclasses.dataclass
class Summary:
    """Readers fill it in as they go, so it holds what they learned before a fault."""

    path: str
    format: str
    files: int = 0
    bytes: int = 0
    compression: str | None = None
    unit: str = "record"
    count: int | None = None
    """None if it would take long to tell."""

    examined: int = 0
    """The elements that the fields and the steps were taken from."""

    splits: dict[str, int] = dataclasses.field(default_factory=dict)
    steps: dict[str, int] | None = None
    details: dict[str, Any] = dataclasses.field(default_factory=dict)
    fields: list[FieldSummary] = dataclasses.field(default_factory=list)
    """For episodes, these are the fields of one step."""

    meta: list[FieldSummary] = dataclasses.field(default_factory=list)
    load: str | None = None
    notes: list[str] = dataclasses.field(default_factory=list)
    verified: str | None = None
    """What was checked, if all was read and found sound."""

    faults: list[str] = dataclasses.field(default_factory=list)
    fault_count: int = 0
    missing_library: bool = False

    def add_fault(self, error: BaseException) -> None:
        self.missing_library |= isinstance(error, ModuleNotFoundError)
        if (message := message_of(error)) not in self.faults:
            self.fault_count += 1
            if len(self.faults) < MOST_FAULTS:
                self.faults.append(message)

    @contextlib.contextmanager
    def noting_faults(self) -> Iterator[None]:
        try:
            yield
        except (HeadraceError, OSError, ValueError, ModuleNotFoundError) as error:
            self.add_fault(error)
