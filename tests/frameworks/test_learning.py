"""The examples of online learning really learn, through a killed worker and a restart."""

import re
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

pytest.importorskip("torch")

EXAMPLES = Path(__file__).parents[2] / "examples"
RANDOM_RETURN = 22


def start(example, folder):
    command = [sys.executable, EXAMPLES / example]
    return subprocess.Popen(
        command, cwd=folder, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )


def updates(trainer, said):
    for line in trainer.stdout:
        said.append(line)
        if found := re.match(r"update (\d+): mean return (\d+)", line):
            yield int(found[1]), int(found[2])


@pytest.mark.long
@pytest.mark.parametrize("example", ["ppo.py", "dqn.py"])
def test_an_agent_learns_through_a_killed_worker_and_a_restart(example, tmp_path):
    said = []
    with start(example, tmp_path) as trainer:
        try:
            progress = updates(trainer, said)
            assert next(progress)[1] < 3 * RANDOM_RETURN
            below = psutil.Process(trainer.pid).children(recursive=True)
            max(below, key=lambda each: each.cpu_times().user).kill()
            stopped_at = next(update for update, mean in progress if mean > 5 * RANDOM_RETURN)
        finally:
            trainer.kill()
    assert "new workers" in "".join(said), said
    with start(example, tmp_path) as trainer:
        try:
            progress = updates(trainer, said)
            assert next(progress)[0] > stopped_at, said
            assert any(mean > 10 * RANDOM_RETURN for _, mean in progress), said
        finally:
            trainer.kill()
