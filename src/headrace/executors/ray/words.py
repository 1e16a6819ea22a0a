"""Ray's errors run to many lines: identifiers, the reason, and then general advice."""

import re

from ray.exceptions import RayError

MOST_REASON_CHARACTERS = 400

_IDENTIFIER = re.compile(r"\t\w+: ")


def in_rays_words(error: Exception) -> str:
    text = str(error) if isinstance(error, RayError) else repr(error)
    lines = text.partition("Some common causes")[0].splitlines()
    reason = " ".join(line.strip() for line in lines if not _IDENTIFIER.match(line)).strip()
    if len(reason) > MOST_REASON_CHARACTERS:
        reason = f"...{reason[-MOST_REASON_CHARACTERS:]}"
    return f"Ray says: {reason}"
