"""What the local cache knows a version of a remote file by.

That is a hash, so no URL or option is ever written down. Credentials are left out of it, since
they are renewed while the file stays. All else counts: a difference that does not matter costs a
fetch, but one that is missed could serve another file's bytes.
"""

import hashlib
import re
from collections.abc import Iterator, Mapping

from headrace.storage.refs import Stamp

_NAME_BYTES = 16

_PASSWORD = re.compile(r"(://[^/:@]*):[^/@]*@")
_QUERY = re.compile(r"\?((?:(?!::).)*)")
_SIGNATURE = re.compile(r"(^|&)(x-amz-signature|x-goog-signature|signature|sig)=", re.IGNORECASE)
_PART_OF_SIGNATURE = re.compile(
    r"(x-amz-.*|x-goog-.*|signature|expires|policy|key-pair-id|awsaccesskeyid|googleaccessid"
    r"|sig|s[eiprstv]|sip|spr|srt|sk[estv]|sk[ot]id)=",  # The short ones are Azure's.
    re.IGNORECASE,
)
_CREDENTIAL = re.compile(
    r"key|secret|token|passw|credential|auth|cookie|connection_string", re.IGNORECASE
)


def name_of(url: str, options: Mapping[str, object], stamp: Stamp) -> str:
    """The options count because they may choose the server, as `endpoint_url` does."""
    place = _QUERY.sub(_unsigned, _PASSWORD.sub(r"\1@", url))
    known = [place, sorted(_plain_options(options, "")), *stamp]
    return hashlib.sha256(ascii(known).encode()).digest()[:_NAME_BYTES].hex()


def _unsigned(query: re.Match[str]) -> str:
    if not _SIGNATURE.search(query[1]):
        return query[0]
    rest = "&".join(part for part in query[1].split("&") if not _PART_OF_SIGNATURE.match(part))
    return f"?{rest}" if rest else ""


def _plain_options(value: object, path: str) -> Iterator[tuple[str, str]]:
    if isinstance(value, Mapping):
        for name, each in value.items():
            if not _CREDENTIAL.search(str(name)):
                yield from _plain_options(each, f"{path}/{name}")
    elif isinstance(value, list | tuple):
        for number, each in enumerate(value):
            yield from _plain_options(each, f"{path}/{number}")
    elif isinstance(value, str | int):
        yield path, str(value)
