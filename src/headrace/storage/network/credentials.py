"""Keeps passwords, tokens and signatures out of the text of paths and errors."""

import re
from collections.abc import Iterator, Mapping
from urllib.parse import unquote

# A password, unlike a port, may have a slash in it that nobody escaped.
_USER = re.compile(r"(?<=://)([^/?#\s]*|[^/:\s\[]+:(?!\d+/)[^:\s]*)@")
_QUERY = re.compile(r"(https?://[^?\s]*)\?((?:(?!::)[^\s'\"])*)")
_HARMLESS_OPTION = re.compile(r"endpoint|region|profile|host|protocol|cache", re.IGNORECASE)

# To hide shorter words would garble the message.
_SHORTEST_IN_URL, _SHORTEST_IN_OPTIONS = 8, 4


def describe_error(error: BaseException, url: str, options: Mapping[str, object]) -> str:
    """The error's class and message, less whatever it quotes of the secrets in a request."""
    text = without_secrets(f"{type(error).__name__}: {error}".removesuffix(": "))
    in_url = _USER.findall(url) + [query for _, query in _QUERY.findall(url)]
    words = [w for part in in_url for w in re.split("[:&=]", part) if len(w) >= _SHORTEST_IN_URL]
    secrets = {*in_url, *words, *map(unquote, words), *_secrets_in(options)}
    for secret in sorted(filter(None, secrets), key=len, reverse=True):
        text = text.replace(secret, "***")
    return text.rstrip(".")


def _secrets_in(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield from (each for each in (value, *value.split()) if len(each) >= _SHORTEST_IN_OPTIONS)
    elif isinstance(value, Mapping):
        for name, each in value.items():
            if isinstance(each, Mapping) or not _HARMLESS_OPTION.search(str(name)):
                yield from _secrets_in(each)
    elif isinstance(value, list | tuple):
        for each in value:
            yield from _secrets_in(each)


def without_secrets(text: str) -> str:
    """Removes the user, password and query of each URL. Azure's `container@account` stays."""
    text = _USER.sub(lambda m: m[0] if re.search(r"abfss?://$", text[: m.start()]) else "", text)
    return _QUERY.sub(r"\1", text)
