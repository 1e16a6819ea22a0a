"""Runs `headrace inspect`, or another command, in this process."""

import contextlib
import io
import json
from typing import NamedTuple

import headrace as hr
from headrace.cli.main import main


class Done(NamedTuple):
    code: int
    out: str
    err: str


def run(*arguments, command="inspect"):
    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        code = main([command, *map(str, arguments)])
    assert (out.getvalue() + err.getvalue()).replace("\n", "").isprintable()
    return Done(code, out.getvalue(), err.getvalue())


def datasets(*arguments, code=0):
    done = run("--json", *arguments)
    document = json.loads(done.out)
    assert (done.code, document["exit_code"], done.err) == (code, code, ""), done
    return document["datasets"]


def loaded(line, **names):
    names["hr"] = hr
    exec(line, names)
    return names["dataset"]


def inspected(*arguments, **names):
    """The one dataset's summary, and what the printed lines load."""
    [summary] = datasets(*arguments)
    shown = run(*arguments).out.partition("Load it with\n\n")[2].partition("\n\n")[0]
    assert shown.strip() == f"import headrace as hr\n{summary['load']}"
    return summary, loaded(shown, **names)


def layouts(fields):
    return {field["path"]: (field["dtype"], *field["shape"]) for field in fields}
