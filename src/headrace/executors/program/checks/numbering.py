"""Refuses a function that numbers values as it meets them, as `ids.setdefault(key, len(ids))` does.

Each worker fills a table of its own, so one value would get several numbers, and one number several
values. It is a common way to make labels, and nothing in the output shows that they are wrong.
"""

import re
from collections.abc import Collection
from types import FunctionType

from headrace.executors.program.bytecode import names, writes
from headrace.support.errors import PipelineError

# As `writes.spelled` gives them: `table[key] = len(table)`, and the same through `setdefault`.
_NUMBERING = (
    re.compile(
        r"\blen (?P<table>(?:\w+ )+?)CALL (?:COPY \w+ )?(?P=table)(?:\S+ ){1,8}?STORE_SUBSCR"
    ),
    re.compile(r"(?P<table>(?:\w+ ){1,3})setdefault (?:\S+ ){1,8}?len (?P=table)CALL CALL"),
)


def refuse(functions: list[FunctionType], empty: Collection[str]) -> None:
    """`functions` run on several workers, and `empty` names the program's empty containers."""
    codes = [code for function in functions for code in names.nested(function.__code__)]
    for code in (each for each in codes if "len" in each.co_names):
        for match in (m for pattern in _NUMBERING for m in pattern.finditer(writes.spelled(code))):
            name = match["table"].split()[-1]
            is_made_anew = any(
                write.path[-1] == name and write.kind is not writes.WriteKind.EDIT
                for each in codes
                for write in writes.writes_in(each)
            )
            if name in empty and not is_made_anew:
                raise PipelineError(
                    f"{code.co_name} numbers values by len({name}) as it meets them, but each "
                    f"worker has its own {name}, so their numbers would disagree. Fill {name} "
                    "before the epoch, or use prefetch(workers=0)."
                )
