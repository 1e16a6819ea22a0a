"""The formats whose elements say what their fields are."""

from typing import Any

from headrace.cli.inspecting.code import load
from headrace.cli.inspecting.finding import Found
from headrace.cli.inspecting.reading import read_fields
from headrace.cli.inspecting.summary import Summary
from headrace.support.errors import DataError


def describe_rows(found: Found, summary: Summary, *, verify: bool) -> None:
    kind, encoding = found.sniffed.kind or "", found.sniffed.encoding
    options: dict[str, Any] = {"encoding": encoding} if encoding else {}
    if encoding:
        summary.notes.append(f"The text is not UTF-8, and {encoding} is a guess.")
    try:
        dataset, summary.load = load(kind, found.paths, **options)
    except DataError as error:
        if kind != "csv" or "header, pass names=" not in str(error):
            raise
        names = [f"column_{number}" for number in range(found.sniffed.columns)]
        dataset, summary.load = load(kind, found.paths, names=names, **options)
        summary.notes.append("The first row looks like data, so the columns' names are made up.")
    read_fields(dataset, summary, verify=verify, knows_length=kind in ("parquet", "array_record"))
    if kind == "webdataset":
        summary.fields = [field for field in summary.fields if field.path != "__url__"]
