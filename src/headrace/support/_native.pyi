from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import numpy.typing as npt

_Array = np.ndarray[Any, Any]
_Words = npt.NDArray[np.uint64]
_Positions = npt.NDArray[np.int64]
_Copier = Callable[[Any], Any]

MAX_NESTING: int
MOST_REGION_BITS: int
LARGE_ARRAY_BYTES: int

def mix(state: int, value: int, /) -> int: ...
def mix_each(states: _Words | int, values: _Words | int, /) -> _Words: ...
def extend_keys(keys: _Words | int, parts: _Words | int, /) -> _Words: ...
def permute(positions: _Positions, size: int, seed: int, /) -> _Positions:
    """Where a permutation of `range(size)`, chosen by `seed`, sends each of `positions`."""

def digest(value: Any, describe: Callable[[Any], Any]) -> int:
    """Of all of `value`. `describe` gives a stand-in for what is no built-in value or array."""

def sampled_digests(
    items: Sequence[Any], describe: Callable[[Any], Any], path_parts: int, /
) -> _Words:
    """A digest of each item that reads a bounded part of it, and is the same in every process.
    With `path_parts` above 0, only so many of the last parts of any text count."""

def running_digests(items: list[Any], describe: Callable[[Any], Any], before: int, /) -> _Positions:
    """For each item, a sampled digest of it, of the items before it and of `before`."""

def identities(container: list[Any] | tuple[Any, ...] | dict[Any, Any], /) -> int:
    """A digest of which objects it holds. It means something only while they are kept alive."""

def size_of(values: list[Any], /) -> int:
    """About how many bytes the values keep alive."""

def own(values: list[Any], copy_other: _Copier, /) -> None:
    """Replaces each value by one that is writable and that nothing else refers to."""

def call_each(
    steps: list[tuple[Callable[[Any], Any], bool, int]],
    structure: Any,
    columns: list[Any],
    copy: bool,
    start: int,
    stop: int,
    most_bytes: int,
    seconds: float,
    due: int,
    group: int,
    meter: Meter | None,
    detach_other: Callable[[Any, bool], Any],
    uses_up: bool,
) -> tuple[list[Any], _Positions, int, tuple[int, Any] | None]:
    """Takes rows through maps, and filters (`True`), up to a limit. Gives the results, their
    positions, the first position not done, and if that one failed, the step and its exception or
    the coroutine that it returned. Time runs out only at `due`, and each `group` after it.
    Each map's result is detached. With `uses_up`, the lists among `columns` are emptied."""

def take_detached(
    values: list[Any], most_bytes: int, other: Callable[[Any, bool], Any], /
) -> list[Any]:
    """Removes the first of `values`, and gives copies of them, of about `most_bytes` in all."""

def detach(values: list[Any], inputs: Sequence[Any], other: Callable[[Any, bool], Any], /) -> None:
    """Replaces what something else can still change by a copy, but for views of `inputs`."""

def pull(
    iterator: Iterator[Any],
    items: list[Any],
    most: int,
    most_bytes: int,
    seconds: float,
    copy_other: _Copier,
    /,
) -> tuple[int, int, bool, Exception | None]:
    """Appends items as they were when yielded, up to a limit. Gives their count and bytes, whether
    the iterator ended, and its exception if any."""

def assemble(structure: Any, columns: list[Any], count: int, copy: bool) -> list[Any]: ...
def assemble_row(structure: Any, columns: list[Any], index: int) -> Any: ...
def flatten(tree: Any, open_other: Callable[[Any], Any]) -> tuple[list[Any], Any] | None:
    """The leaves and the structure, or None if containers nest deeper than `MAX_NESTING`."""

def transpose(
    rows: list[Any], structure: Any, leaves: int, open_other: Callable[[Any], Any]
) -> list[list[Any]] | None:
    """A list for each leaf, or None unless all rows have the containers of `structure`."""

def is_plain_array(value: Any) -> bool:
    """Whether it is an ndarray whose bytes are all there is to it."""

def all_alike(items: list[Any], /) -> bool:
    """Whether all are plain arrays of one dtype and shape."""

def stack_arrays(items: list[Any], /) -> _Array | None:
    """The items stacked, or None unless `all_alike`."""

def copy_into(body: npt.NDArray[np.uint8], offset: int, array: _Array, /) -> None:
    """Writes the bytes of a plain array, in C order, for another process to read."""

def gather(column: _Array, positions: _Positions, /) -> _Array:
    """`column[positions]`."""

def pick(items: Sequence[Any], positions: _Positions, /) -> list[Any]: ...
def set_copying_threads(count: int, /) -> None:
    """How many threads `assemble` may use to copy large rows into shared memory. At first, one."""

def keep_freed_memory() -> None:
    """Has this process's allocator keep up to 128 MiB that was freed, for its next arrays."""

def release_freed_memory() -> None:
    """Gives back what has been kept since `keep_freed_memory`. Other processes are left alone."""

def memfd_create(name: str, /) -> int:
    """As `os.memfd_create`. It is there on Linux only."""

def map_private(descriptor: int, size: int, /) -> npt.NDArray[np.uint8]:
    """A file's bytes, shared with other processes until they are written to."""

def page_checksums(data: npt.NDArray[np.uint8], /) -> bytes:
    """Four bytes for each 16 KiB, and for the rest."""

class Pages:
    """Verifies each page of `data` against its checksum, when it is first asked about."""

    def __init__(
        self, data: npt.NDArray[np.uint8], checksums: npt.NDArray[np.uint8], /
    ) -> None: ...
    def is_sound(self, offset: int, size: int, /) -> bool: ...
    def rows_are_sound(self, positions: _Positions, row_bytes: int, /) -> bool:
        """Of a table at the start of the data."""

class PixelWork:
    """The time within its `with` counts as this kind of work, for the thread's present stage."""

    def __enter__(self) -> None: ...
    def __exit__(self, *details: object) -> None: ...

DECODING_IMAGES: PixelWork
DECODING_VIDEO: PixelWork
SCALING: PixelWork

class Meter:
    def count(
        self, stage: int, start: Callable[..., Iterator[Any]], arguments: tuple[Any, ...], /
    ) -> Iterator[Any]:
        """`start(*arguments)`, with its time and the lengths of its items charged to `stage`."""

    def enter(self, stage: int, /) -> int:
        """Charges this thread's time to `stage` from now on, and gives the stage before."""

    def leave(self, outer: int, elements: int, /) -> None:
        """Counts `elements` for the current stage, and enters `outer`."""

    def add_call(self, stage: int, seconds: float, blocked: float, /) -> None: ...
    def table(self) -> bytes:
        """A row of doubles for each stage."""

class Alarm:
    """One thread waits for it, without the GIL, while others move its time. It starts unset."""

    def set(self, seconds: float, only_sooner: bool = False) -> None: ...
    def wait(self) -> None:
        """Until its time has come, which unsets it."""

    def wait_for_input(self, descriptor: int, /) -> None:
        """Until its time has passed and there is something to read. A signal or a hang-up may end
        the wait sooner."""

class Memory:
    def __init__(
        self, descriptor: int, region: int, budget: int, region_bits: int, portable: bool, /
    ) -> None: ...
    def empty(self, size: int, /) -> npt.NDArray[np.uint8]:
        """`size` bytes in a new slot."""

    def share(self, arrays: list[_Array], /) -> list[int]:
        """An address for each array, with a hold on it to pass on. An array is copied there, unless
        it already fills a slot and the list is all that refers to it."""

    def adopt(
        self, addresses: list[int], dtype: np.dtype[Any], shape: Sequence[int], /
    ) -> list[_Array]:
        """The arrays at `addresses`, which take over the holds that `share` gave."""

    def release(self, address: int, /) -> None:
        """Ends a hold that `share` gave."""

    def place_arrays(self) -> None:
        """From now on, this thread makes arrays in slots if `share` has met one of their size."""

    def set_budget(self, size: int, /) -> None:
        """Has every process give its free pages back while the file holds more than this."""

    def retire(self) -> None:
        """Frees all but the arrays that this process still has. The others must have ended."""
