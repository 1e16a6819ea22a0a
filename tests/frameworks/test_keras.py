"""Keras 3, and `hr.as_tf_dataset`."""

import collections
import dataclasses
import os
import subprocess
import sys

import keras_checks
import numpy as np
import pytest
from series_job import windows
from support import SLOW

import headrace as hr

tf = pytest.importorskip("tensorflow")
keras = pytest.importorskip("keras")

needs_keras_3 = pytest.mark.skipif(keras.__version__ < "3", reason="needs Keras 3")


@needs_keras_3
def test_an_lstm_learns_in_keras(tmp_path):
    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.layers.LSTM(8, return_sequences=True), keras.layers.Dense(1)])
    model.compile(keras.optimizers.Adam(0.03), keras.losses.BinaryCrossentropy(from_logits=True))
    with windows(tmp_path).prefetch(workers=1) as loader:
        losses = model.fit(loader, epochs=3, verbose=2).history["loss"]
        assert (loader.epoch, int(model.optimizer.iterations)) == (2, 60)
    assert losses[-1] < losses[0] / 2


@needs_keras_3
def test_epochs_and_resume():
    keras_checks.check_epochs()


slow = pytest.mark.skipif(not SLOW, reason="set HEADRACE_SLOW to run it")


@needs_keras_3
@pytest.mark.parametrize("backend", ["jax", pytest.param("torch", marks=slow)])
def test_epochs_and_resume_on_another_backend(backend):
    pytest.importorskip(backend)
    env = {**os.environ, "KERAS_BACKEND": backend, "OMP_NUM_THREADS": "1"}
    command = [sys.executable, keras_checks.__file__]
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def as_tf(dataset, **options):
    return hr.as_tf_dataset(dataset.prefetch(workers=0), **options)


def test_the_signature_is_inferred():
    @dataclasses.dataclass
    class Meta:
        name: str
        raw: bytes

    pair = collections.namedtuple("pair", "x y")
    rows = hr.range(5).map(lambda i: {"p": pair(np.ones(3, "f2"), i), "m": Meta("é", b"a\0")})
    dataset = as_tf(rows.batch(2))
    text = tf.TensorSpec([None], tf.string)
    assert dataset.element_spec == {
        "p": pair(tf.TensorSpec([None, 3], tf.float16), tf.TensorSpec([None], tf.int64)),
        "m": {"name": text, "raw": text},
    }
    batches = list(dataset.as_numpy_iterator())
    assert [batch["p"].y.tolist() for batch in batches] == [[0, 1], [2, 3], [4]]
    assert next(as_tf(rows).as_numpy_iterator())["m"] == {"name": "é".encode(), "raw": b"a\0"}
    padded = hr.range(12).map(lambda i: np.ones((1 + i // 10, 3))).batch(2, pad=0)
    assert [batch.shape[1] for batch in as_tf(padded)] == [1, 1, 1, 1, 1, 2]


def test_other_mappings_become_dicts():
    [got] = as_tf(hr.source([collections.UserDict(ids=[1, 2])])).as_numpy_iterator()
    assert got["ids"].tolist() == [1, 2]


def test_a_signature_may_narrow_numbers_that_fit():
    signature = tf.TensorSpec([], tf.float32), tf.TensorSpec([], tf.int32)
    pairs = as_tf(hr.source([(0.5, 7), (0.5, 2**40)]), signature=signature).as_numpy_iterator()
    assert next(pairs) == (0.5, 7)
    with pytest.raises(tf.errors.OpError, match=r"expected int32.*but got int64"):
        next(pairs)
    with pytest.raises(TypeError, match="TensorSpec as the signature of field 'x', but got"):
        as_tf(hr.range(1), signature={"x": tf.int32})


def test_bfloat16_tensors_go_to_tensorflow():
    torch = pytest.importorskip("torch")
    [got] = as_tf(hr.source([torch.tensor([1.5], dtype=torch.bfloat16)]))
    assert (got.dtype, got.numpy().tolist()) == (tf.bfloat16, [1.5])


def test_each_pass_is_the_next_epoch_and_states_stay_exact():
    numbers = hr.range(9).shuffle()
    with numbers.prefetch(mode="thread") as loader:
        dataset = hr.as_tf_dataset(loader)
        for epoch in range(2):
            got = [(int(number), loader.state_dict()) for number in dataset]
            assert [number for number, _ in got] == list(numbers.epoch(epoch))
            assert [state["taken"] for _, state in got] == list(range(1, 10))
        loader.load_state_dict(got[2][1])
        assert list(map(int, hr.as_tf_dataset(loader))) == list(numbers.epoch(1))[3:]


def test_what_does_not_fit(monkeypatch):
    growing = hr.range(6).map(lambda i: {"x": np.ones((1, 1 + i // 5))})
    with pytest.raises(tf.errors.OpError, match=r"field 'x', but got float64 of shape \(1, 2\)"):
        list(as_tf(growing))
    assert len(list(as_tf(growing, signature={"x": tf.TensorSpec([1, None], tf.float64)}))) == 6
    with pytest.raises(tf.errors.OpError, match=r"expected int64.*but got float64"):
        list(as_tf(hr.source([1, 2, 3, 4, 5.5])))
    with pytest.raises(hr.DataError, match="field 'x', but got None"):
        as_tf(hr.source([{"x": None}]))
    with pytest.raises(hr.DataError, match=r"fields \['x'\].*\['y'\]"):
        as_tf(hr.source([{"x": 1}, {"y": 1}]))
    with pytest.raises(hr.DataError, match="signature="):
        as_tf(hr.range(0))
    with pytest.raises(TypeError, match=r"prefetch\(\) on it"):
        hr.as_tf_dataset(growing)
    monkeypatch.setitem(sys.modules, "tensorflow", None)
    with pytest.raises(ModuleNotFoundError, match=r"pip install .*\[tensorflow\]"):
        as_tf(growing)
