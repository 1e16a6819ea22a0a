"""A hook for MkDocs, so that links to `examples/` work both in a clone and on the site."""

import re
from pathlib import Path
from typing import Any

from mkdocs.structure.files import File, Files

EXAMPLES = Path(__file__).parents[2] / "examples"


def on_files(files: Files, config: Any) -> Files:
    for path in sorted(EXAMPLES.glob("*.py")):
        page = f"# examples/{path.name}\n\n````python\n{path.read_text()}````\n"
        files.append(File.generated(config, f"examples/{path.stem}.md", content=page))
    return files


def on_page_markdown(markdown: str, **_: Any) -> str:
    return re.sub(r"\]\(\.\./((?:\.\./)*examples/\w+)\.py\)", r"](\1.md)", markdown)
