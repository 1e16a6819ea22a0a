"""`prefetch(to=...)` on JAX's side."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from support import load, until_error

import headrace as hr

jax = pytest.importorskip("jax")


def test_a_model_learns_in_jax():
    x = np.random.default_rng(0).normal(size=(256, 4))
    examples = hr.arrays({"x": x, "y": np.sin(x[:, :1])}).shuffle().batch(32)
    first, second = np.random.default_rng(1).normal(size=(2, 4, 16)).astype("f4") / 4

    def loss_of(weights, batch):
        return ((jax.numpy.tanh(batch["x"] @ weights[0]) @ weights[1] - batch["y"]) ** 2).mean()

    @jax.jit
    def step(weights, batch):
        loss, slopes = jax.value_and_grad(loss_of)(weights, batch)
        return jax.tree.map(lambda w, g: w - 0.1 * g, weights, slopes), loss

    weights, losses = (first, second[:1].T), []
    with examples.repeat(5).prefetch(to="jax", workers=1) as loader:
        for batch in loader:
            assert isinstance(batch["x"], jax.Array)
            weights, loss = step(weights, batch)
            losses.append(float(loss))
    assert sum(losses[-8:]) < sum(losses[:8]) / 2


def test_kept_arrays_stay_right_and_text_stays_text():
    rows = hr.range(40).map(lambda i: {"x": np.full(50_000, i, "f4"), "name": str(i)})
    device = jax.devices()[-1]
    got = load(rows.batch(2), to=device, size=2, workers=1)
    assert {batch["x"].device for batch in got} == {device}
    for batch, expected in zip(got, rows.batch(2), strict=True):
        assert np.array_equal(batch["x"], expected["x"])
        assert batch["name"].tolist() == expected["name"].tolist()


def test_torch_tensors_go_to_jax():
    torch = pytest.importorskip("torch")
    [got] = load(hr.source([torch.tensor([1.5], dtype=torch.bfloat16)]), workers=0, to="jax")
    assert (got.dtype, got.tolist()) == (jax.numpy.bfloat16, [1.5])


def test_arrays_of_jax_are_placed_too_but_not_its_keys():
    pytest.importorskip("torch")
    element = jax.numpy.ones(2), jax.random.key(0)
    [(array, key)] = load(hr.source([element]), workers=0, to="torch")
    assert (type(array).__name__, array.tolist(), key == element[1]) == ("Tensor", [1, 1], True)


def test_an_integer_that_jax_would_cut_is_an_error_at_its_place():
    with hr.source([{"id": 1}, {"id": 2**40}]).batch(1).prefetch(to="jax", workers=0) as loader:
        batches = iter(loader)
        before, error = until_error(batches)
        assert (len(before), loader.state_dict()["taken"]) == (1, 1)
        assert "field 'id' as int32" in str(error)
        with pytest.raises(hr.DataError, match="jax_enable_x64"):
            next(batches)


def test_shardings_over_two_hosts_of_two_devices():
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    command = [sys.executable, Path(__file__).with_name("jax_host.py"), str(port)]
    env = {**os.environ, "JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "2"}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    hosts = [subprocess.Popen([*command, str(rank)], env=env, **pipes) for rank in range(2)]
    try:
        outputs = [host.communicate(timeout=100)[0] for host in hosts]
    finally:
        for host in hosts:
            host.kill()
    assert all("checked" in output.splitlines() for output in outputs), "\n".join(outputs)
