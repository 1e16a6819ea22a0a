"""The paths of files, as a dataset."""

from __future__ import annotations

from headrace.dataset import Indexed
from headrace.formats.paths import Paths, resolve
from headrace.operators.sources import Items


def files(paths: Paths) -> Indexed[str]:
    """The absolute path of each file that `paths` matches. No file is opened.

    `paths` is a path, a glob (`**` descends into folders), a brace range or list such as
    `"part-{000..127}.jpg"`, or a list of them. The matches of each are sorted, and having none is
    an error.
    """
    return Indexed(Items("files", resolve(paths)))
