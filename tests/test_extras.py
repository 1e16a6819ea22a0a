"""A library that is installed, but does not fit its environment."""

import pytest

from headrace.support.extras import require


def test_a_pyarrow_that_is_too_new_for_numpy_gives_the_command(tmp_path, monkeypatch):
    said = "pyarrow requires NumPy 2.0 or newer, found 1.26.4"  # the words of pyarrow 26 and 27
    (tmp_path / "too_new.py").write_text(f"raise ImportError({said!r})")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(ImportError, match=r'(?s)found 1\.26\.4.*pip install "pyarrow<26"'):
        require("too_new", extra="arrow", purpose="hr.parquet")
