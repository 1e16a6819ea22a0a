"""Writes small JPEG files of each kind that the short cut takes, into the folder given."""

import itertools
import sys
from pathlib import Path

import numpy as np
from PIL import Image

rng = np.random.default_rng(0)
kinds = itertools.product(["L", 0, 1, 2], [(1, 5), (17, 33), (35, 130)], [10, 75, 100], [0, 1])
for number, (kind, size, quality, optimize) in enumerate(kinds):
    image = Image.fromarray(rng.integers(0, rng.choice([8, 256]), (*size, 3), np.uint8))
    options = {} if kind == "L" else {"subsampling": kind}
    path = Path(sys.argv[1], f"{number}.jpg")
    image.convert("RGB" if options else "L").save(
        path, quality=quality, optimize=optimize, **options
    )
