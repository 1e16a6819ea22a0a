"""Text and numbers, as messages and reports show them."""


def printable(text: str, longest: int | None = None) -> str:
    """With control characters escaped, so that a user's text cannot act on a terminal."""
    text = "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)
    return text if longest is None or len(text) <= longest else f"{text[: longest - 3]}..."


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def format_bytes(count: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if count < 999.5:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:,.1f} TB"


def format_seconds(seconds: float) -> str:
    for unit, scale in (("µs", 1e6), ("ms", 1e3)):
        if seconds * scale < 999.5:
            return f"{seconds * scale:.3g} {unit}"
    return f"{seconds:,.1f} s"


def format_rate(rate: float) -> str:
    return f"{rate:,.0f} elements a second" if rate >= 100 else f"{rate:.3g} elements a second"
