"""The examples in the docs and in examples/ all run."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
from support import run_script
from tfds_files import SAMPLES, needs_samples

ROOT = Path(__file__).parent.parent
PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").rglob("*.md"))]

# What the pages take for granted.
PREAMBLE = f"""
sys.path.append({str(ROOT / "examples")!r})
from pathlib import Path
import demo_data
demo_data.write_missing()
urls = [path.absolute().as_uri() for path in Path("series").iterdir()]
"""
LEROBOT = f"""
sys.path.append({str(ROOT / "tests" / "episodes")!r})
import lerobot_files
lerobot_files.write_dataset(Path("demo_lerobot"), "v3.0", [9, 7])
"""
MAY_SAY = r"(The cache in .* for its scaled frames,|skip_errors dropped) .*\n"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_a_page_runs_and_its_links_lead_somewhere(page, tmp_path):
    text = page.read_text()
    if examples := re.findall(r"```python\n(.*?)```", text, re.S):
        script = "\n".join([PREAMBLE, LEROBOT * ("demo_lerobot" in text), *examples])
        run_script(tmp_path, script, may_say=MAY_SAY)
    for target in re.findall(r"\]\((?!http)([^)#]+)", text):
        assert (page.parent / target).exists(), target


@pytest.mark.parametrize(
    ("example", "says"),
    [
        ("demo_data.py", "Wrote demo_robot and series."),
        ("quickstart.py", "with prefetch:"),
        ("gym_rollouts.py", "update  60"),
        ("http_cursor.py", "no finished page was fetched again."),
        ("http_pages.py", "1000 pages"),
        ("language_model.py", "The batches are the same."),
        ("time_series.py", "from the cache"),
        ("image_classification.py", "Epoch 2: 1000 images"),
        ("imagenet.py", "val: 50 images"),
        ("robot_curation.py", "of 364 steps."),
        ("robot_nested.py", "Decoded 364 steps"),
        ("robot_octo.py", "goal_image    uint8[64, 57, 57, 3]"),
        ("robot_stitching.py", "3 contexts give 364 chunks"),
    ],
)
@pytest.mark.long
def test_an_example_runs(example, says, tmp_path):
    done = subprocess.run(
        [sys.executable, ROOT / "examples" / example], capture_output=True, text=True, cwd=tmp_path
    )
    assert (done.returncode, done.stderr) == (0, ""), done.stderr
    assert says in done.stdout


@needs_samples
@pytest.mark.parametrize(
    ("example", "says"),
    [("nested", "Decoded 250 steps"), ("octo", "kept 225 of 250"), ("stitching", "250 chunks")],
)
def test_a_robot_example_runs_on_a_given_directory(example, says):
    script, directory = ROOT / f"examples/robot_{example}.py", SAMPLES / "tfds/octo/bridge_dataset"
    done = subprocess.run([sys.executable, script, directory], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, ""), done.stderr
    assert says in done.stdout


@needs_samples
@pytest.mark.long
def test_the_vla_example_mixes_two_real_robots_and_resumes():
    folders = SAMPLES / "tfds/octo/bridge_dataset", SAMPLES / "lerobot/v21_g1"
    command = [sys.executable, ROOT / "examples/robot_vla.py", *folders, "29"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, ""), done.stderr
    assert "'camera': (32, 2, 224, 224, 3)" in done.stdout
    assert done.stdout.endswith("Action widths: [7, 26]\nResumed exactly: True\n")


def test_importing_loads_nothing_heavy(tmp_path):
    heavy = ["asyncio", "cloudpickle", "google", "jax", "rich", "subprocess", "tensorflow", "torch"]
    script = f"hr.range(1).batch(1).prefetch(); print([n for n in {heavy} if n in sys.modules])"
    assert run_script(tmp_path, script) == "[]\n"


@pytest.mark.parametrize("modules", ["accelerate, headrace", "headrace, accelerate"])
@pytest.mark.framework
def test_a_trainer_knows_the_first_loader_of_a_program(modules):
    pytest.importorskip("accelerate")
    script = f"""if True:
        import {modules}
        loader = accelerate.Accelerator(cpu=True).prepare(headrace.range(2).prefetch(workers=0))
        print([loader.end_of_dataloader for _ in loader])"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stdout == "[False, True]\n", done.stderr


@pytest.mark.framework
def test_element_types_flow_through_a_pipeline(tmp_path):
    (tmp_path / "user.py").write_text(
        "from collections.abc import Iterator\n"
        "from typing import assert_type\n"
        "import headrace as hr\n"
        "async def fetch(url: str) -> bytes: return b''\n"
        "def halves(n: int) -> Iterator[float]: yield n / 2\n"
        "names = hr.range(3).map(lambda n: str(n)).shuffle().take(2)\n"
        "assert_type(names, hr.Indexed[str])\n"
        "assert_type(names[0], str)\n"
        "assert_type(names.map(fetch, concurrency=2).filter(len), hr.Dataset[bytes])\n"
        "assert_type(hr.source([1]).flat_map(halves).enumerate(), hr.Dataset[tuple[int, float]])\n"
        "assert_type(next(iter(names.filter(bool).cache().prefetch())), str)\n"
    )
    # Reading the frameworks' types takes most of a minute, and `make lint` does that already.
    others = "torch.*,jax.*,ray.*,accelerate.*,PIL.*,rich.*,av.*,pyarrow.*"
    (tmp_path / "mypy.ini").write_text(
        f"[mypy]\nfollow_imports = silent\n[mypy-{others}]\nfollow_imports = skip\n"
    )
    command = [sys.executable, "-m", "mypy", "--strict", "user.py"]
    checked = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
    assert checked.returncode == 0, checked.stdout


def test_the_guarantees_name_tests_that_exist():
    named = set(re.findall(r"`(test_\w+)`", (ROOT / "docs/reference/guarantees.md").read_text()))
    code = "".join(path.read_text() for path in (ROOT / "tests").rglob("test_*.py"))
    assert named
    assert named - set(re.findall(r"def (test_\w+)", code)) == set()
