"""Headrace beside its peers. Run `python -m benchmarks --help` in the repository's root."""

import sys
from pathlib import Path

# The data comes from the examples' writers, which import one another as scripts do.
sys.path.append(str(Path(__file__).parent.parent / "examples"))
