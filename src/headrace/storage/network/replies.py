"""What a server said, from the exceptions of aiohttp, httpx, requests, urllib and botocore."""

import contextlib
import re
import time
from collections.abc import Mapping
from email.utils import mktime_tz, parsedate_tz
from typing import Any

_RATE_LIMIT_SPENT = re.compile(r"\br=0; *t=(\d+)")


def status_of(error: BaseException) -> object:
    reply = getattr(error, "response", None)
    return (
        getattr(error, "status", None)
        or getattr(error, "code", None)
        or getattr(reply, "status_code", None)
    )


def seconds_to_wait(error: BaseException) -> float:
    """The pause that `Retry-After` or Hugging Face's `RateLimit` asks for, or else zero."""
    headers = _headers_of(error) or (_headers_of(error.__cause__) if error.__cause__ else {})
    asked = headers.get("retry-after", "").strip()
    if re.fullmatch(r"[0-9]+(\.[0-9]+)?", asked):
        return float(asked)
    if date := parsedate_tz(asked):
        with contextlib.suppress(ValueError, OverflowError):
            return max(0.0, mktime_tz(date) - time.time())
    spent = _RATE_LIMIT_SPENT.search(headers.get("ratelimit", ""))
    return float(spent[1]) if spent else 0.0


def _headers_of(error: BaseException) -> dict[str, str]:
    reply: Any = getattr(error, "response", error)
    if isinstance(reply, Mapping):
        headers = reply.get("ResponseMetadata", {}).get("HTTPHeaders")
    else:
        headers = getattr(reply, "headers", None)
    return {name.lower(): str(value) for name, value in headers.items()} if headers else {}
