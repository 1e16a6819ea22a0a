"""Guesses a file's format from its first bytes, for error messages."""

import codecs

HEAD_BYTES = 512

_SIGNATURES = (
    (0, b"PAR1", "a Parquet file"),
    (0, b"\x83\xaf\x70\xd1\x0d\x88\x4a\x3f", "an ArrayRecord or Riegeli file"),
    (0, b"ARROW1", "an Arrow file"),
    (0, b"Obj\x01", "an Avro file"),
    (0, b"\x89HDF\r\n", "an HDF5 file"),
    (0, b"\x93NUMPY", "a NumPy .npy file"),
    (0, b"SQLite format 3", "an SQLite database"),
    (0, b"PK\x03\x04", "a ZIP archive"),
    (257, b"ustar", "a tar archive"),
    (0, b"\x1f\x8b\x08", "GZIP data"),
    (0, b"\x28\xb5\x2f\xfd", "Zstandard data"),
    (0, b"\xfd7zXZ\x00", "xz data"),
    (4, b"1AY&SY", "bzip2 data"),
    (0, b"\x04\x22\x4d\x18", "LZ4 data, which has to be decompressed first"),
    (0, b"\x89PNG\r\n", "a PNG image"),
    (0, b"\xff\xd8\xff", "a JPEG image"),
    (4, b"ftypavif", "an AVIF image, which needs Pillow 11.3 or later"),
    (4, b"ftypheic", "a HEIC image"),
    (4, b"ftyp", "an MP4 video"),
    (0, b"version https://git-lfs", "a Git LFS pointer, which `git lfs pull` replaces with data"),
    (0, b"\xff\xfe", "UTF-16 text"),
)


def likely_format(head: bytes) -> str | None:
    """Words to follow "it looks like", if the first `HEAD_BYTES` of a file give it away."""
    for offset, signature, name in _SIGNATURES:
        if head.startswith(signature, offset):
            return name
    if len(head) >= 16 and not any(head):
        return "a run of zeros, as an unfinished download leaves"
    try:
        text = codecs.getincrementaldecoder("utf-8-sig")().decode(head).strip()
    except UnicodeDecodeError:
        return None
    if len(head) < 4 or not text or not "".join(text.split()).isprintable():
        return None
    name = {"{": "JSON", "[": "JSON", "<": "HTML or XML"}.get(text[0], "text")
    return f"{name}, starting {text[:40]!r}"
