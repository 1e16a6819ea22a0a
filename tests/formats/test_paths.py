import os
from pathlib import Path

import pytest

import headrace as hr
from headrace.storage import locate

NAMES = ["b-09", "b-10", "b-11", "n8", "n9", "n10", "[x]", "x", "{a,b}", ".hidden", "v[1]/deep/c"]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    for name in NAMES:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))


@pytest.mark.parametrize(
    ("paths", "names"),
    [
        ("x", ["x"]),
        (Path("x"), ["x"]),
        ("~/x", ["x"]),
        ("b-*", ["b-09", "b-10", "b-11"]),
        ("n[89]", ["n8", "n9"]),
        ("*", sorted(NAMES[:-2])),
        ("**/c", ["v[1]/deep/c"]),
        ("v[1]/*/?", ["v[1]/deep/c"]),
        ("b-{09..11}", ["b-09", "b-10", "b-11"]),
        ("n{8..10}", ["n8", "n9", "n10"]),
        ("{x,n{9,8}}", ["n8", "n9", "x"]),
        ("{n,b-}1*", ["b-10", "b-11", "n10"]),
        ("[x]", ["[x]"]),
        ("{a,b}", ["{a,b}"]),
        (["x", "n?", Path("x")], ["x", "n8", "n9", "x"]),
        ({"x", "n8", "n9"}, ["n8", "n9", "x"]),
    ],
)
def test_matches(tmp_path, paths, names):
    dataset = hr.files(paths)
    assert list(dataset) == [str(tmp_path / name) for name in names]
    assert len(dataset) == len(names)


@pytest.mark.parametrize(
    ("paths", "error", "words"),
    [
        (
            "*.tfrecord",
            FileNotFoundError,
            r"No file matches '\*.tfrecord'.*holds .*b-09.* and more",
        ),
        ("v[1]/shallow/c", FileNotFoundError, r"v\[1\] holds deep/\."),
        (["x", "y"], FileNotFoundError, "No file matches 'y'"),
        ("b-{09..99999999999}", FileNotFoundError, "'b-12', which is part of"),
        ("{x,y}", FileNotFoundError, "'y', which is part of"),
        ("x/y", FileNotFoundError, "x cannot be listed"),
        ("v[1]", IsADirectoryError, r"is a folder.*v\[1\]/\*'.*holds deep/"),
        ([], ValueError, "list of paths is empty"),
        ("", ValueError, "empty string"),
        ("nosuch://bucket/data-*", ValueError, "Protocol not known"),
        (Path("s3://bucket/x"), ValueError, "Give it as a str"),
        (None, TypeError, "but got NoneType"),
        ([["x"]], TypeError, "but got list"),
    ],
)
def test_errors_show_the_fix(paths, error, words):
    with pytest.raises(error, match=words):
        hr.files(paths)


def test_a_broken_link_is_not_passed_over():
    Path("b-12").symlink_to("gone")
    with pytest.raises(FileNotFoundError, match="b-12 is a link to gone"):
        hr.files("b-*")


def test_a_link_to_itself_does_not_hide_its_folder(tmp_path):
    (tmp_path / "odd/inner").mkdir(parents=True)
    (tmp_path / "odd/loop").symlink_to("loop")
    assert locate(tmp_path / "odd").entries() == {"inner": True, "loop": False}
    with pytest.raises(FileNotFoundError, match="holds inner/, loop"):
        hr.files(tmp_path / "odd/*.csv")


def test_a_pipe_is_refused_before_it_can_block():
    os.mkfifo("pipe")
    with pytest.raises(ValueError, match="is a pipe"):
        hr.tfrecord("pipe")
