"""A library that is installed, but does not fit its environment."""

import sys

import pytest

import headrace as hr


def test_a_pyarrow_that_is_too_new_for_numpy_gives_the_command(tmp_path, monkeypatch):
    said = "pyarrow requires NumPy 2.0 or newer, found 1.26.4"  # the words of pyarrow 26 and 27
    (tmp_path / "pyarrow.py").write_text(f"raise ImportError({said!r})")
    (tmp_path / "a.parquet").write_bytes(b"PAR1")
    monkeypatch.syspath_prepend(tmp_path)
    for name in [name for name in sys.modules if name.partition(".")[0] == "pyarrow"]:
        monkeypatch.delitem(sys.modules, name)
    with pytest.raises(ImportError, match=r'(?s)found 1\.26\.4.*pip install "pyarrow<26"'):
        list(hr.parquet(tmp_path / "a.parquet"))
