"""Ray mode. What needs a cluster is in on_ray.py, which runs in a network namespace of its own."""

import subprocess
import sys
from pathlib import Path

import pytest
from support import run_script

import headrace as hr

TESTS = Path(__file__).parent
LOOPBACK_ONLY = ["sh", "-c", 'ip link set lo up && exec "$@"', "sh"]


def namespace():
    for flags in ("-n", "-rn"):
        command = ["unshare", flags, *LOOPBACK_ONLY]
        if not subprocess.run(["env", *command, "true"], capture_output=True).returncode:
            return command
    pytest.skip("Ray is run only in a network namespace, and none is permitted here")


@pytest.mark.timeout(600)
@pytest.mark.framework
def test_on_a_cluster():
    command = [*namespace(), sys.executable, "-m", "pytest", "-q", "--tb=short", "tests/on_ray.py"]
    done = subprocess.run(command, capture_output=True, text=True, cwd=TESTS.parent)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.framework
def test_with_no_cluster_none_is_started(tmp_path):
    code = """
        try:
            iter(hr.range(3).prefetch(mode="ray", workers=2, memory="1MB"))
        except hr.PipelineError as error:
            print(error, sys.modules["ray"].is_initialized())
    """
    said = run_script(tmp_path, code, *namespace())
    assert 'ray.init(address="auto")' in said
    assert said.endswith("False\n")


def test_a_missing_extra_gives_its_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(ModuleNotFoundError, match=r'mode="ray".*pip install ".\[ray\]"'):
        iter(hr.range(3).prefetch(mode="ray"))
    assert list(hr.range(3).prefetch(mode="ray", workers=0)) == [0, 1, 2]
