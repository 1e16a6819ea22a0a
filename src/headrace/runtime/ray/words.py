"""Ray's errors run to many lines, of which the last say why."""

from __future__ import annotations

from ray.exceptions import RayError

MOST_REASON_CHARACTERS = 400


def in_rays_words(error: Exception) -> str:
    reason = " ".join(str(error).split()) if isinstance(error, RayError) else repr(error)
    if len(reason) > MOST_REASON_CHARACTERS:
        reason = f"...{reason[-MOST_REASON_CHARACTERS:]}"
    return f"Ray says: {reason}"
