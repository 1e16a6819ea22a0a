"""What must hold on each backend of Keras. As a script, it runs without TensorFlow."""

import sys

import numpy as np

import headrace as hr

ROWS = hr.range(12).shuffle().map(lambda i: (np.float32([i]), np.float32([0])))


def fitted(keras, loader, epochs=3, **options):
    """A model that stays the identity, so that its loss tells which batch it saw."""
    model = keras.Sequential([keras.layers.Dense(1, kernel_initializer="ones")])
    model.compile(keras.optimizers.SGD(0.0), "mae")
    seen, states = [], []

    class Note(keras.callbacks.Callback):
        def on_train_batch_end(self, batch, logs):
            seen.append(float(logs["loss"]))
            states.append(loader.state_dict())

    model.fit(loader, epochs=epochs, verbose=0, callbacks=[Note()], **options)
    return model, seen, states


def running_means(batches):
    sums = np.cumsum([float(x.mean()) for x, _ in batches])
    return (sums / np.arange(1, len(sums) + 1)).tolist()


def check_epochs():
    """Keras sees each batch of each epoch once, though it looks at the first to build the model."""
    kept = ROWS.random_map(lambda row, rng: (row, rng.random()), 2).filter(lambda p: p[1] < 0.5)
    uneven = kept.map(lambda pair: pair[0]).batch(1)
    assert 2 < len(list(uneven)) < len(list(uneven.epoch(1))) - 1
    loaders = [each.prefetch(workers=0) for each in (ROWS.batch(4), uneven)]  # before the import

    import keras

    for loader, dataset in zip(loaders, (ROWS.batch(4), uneven), strict=True):
        first, *later = [list(dataset.epoch(k)) for k in range(3)]
        rest = [mean for batches in later for mean in running_means(batches)]
        model, seen, states = fitted(keras, loader)
        np.testing.assert_allclose(seen, running_means(first) + rest, 1e-5)
        loader.load_state_dict(states[1])
        np.testing.assert_allclose(fitted(keras, loader)[1], running_means(first[2:]) + rest, 1e-5)
    uneven_loader = loaders[1]
    uneven_loader.load_state_dict(states[len(first) - 1])  # from an epoch's end
    np.testing.assert_allclose(fitted(keras, uneven_loader, epochs=2)[1], rest, 1e-5)
    with np.testing.assert_raises_regex(ValueError, "class_weight= beside a Loader"):
        model.fit(uneven_loader, class_weight={0: 2.0})
    check_a_stopped_fit(keras, model)
    check_lists_of_inputs(keras)
    check_a_mask_and_a_later_start(keras, model)
    in_order = hr.range(6).map(lambda i: np.float32([i])).batch(4).prefetch(workers=0)
    assert model.predict(in_order, verbose=0).ravel().tolist() == list(range(6))
    assert model.evaluate(loaders[0], verbose=0) == 5.5


def check_a_stopped_fit(keras, model):
    """The next `fit` must start from the state that was loaded, not from the stopped epoch."""
    loader, taken = ROWS.batch(4).prefetch(workers=0), []

    class Stop(keras.callbacks.Callback):
        def on_train_batch_end(self, batch, logs):
            taken.append(loader.state_dict()["taken"])
            model.stop_training = True

    for _ in range(2):
        model.fit(loader, verbose=0, callbacks=[Stop()])
        loader.load_state_dict(loader.state_dict())
    assert taken == [1, 2]


def check_a_mask_and_a_later_start(keras, model):
    masked = ROWS.batch(5, mask="valid").prefetch(workers=0)
    np.testing.assert_allclose(model.evaluate(masked, verbose=0), 5.5, 1e-5)
    assert len(model.predict(masked, verbose=0)) == 12
    later = fitted(keras, ROWS.batch(4).prefetch(workers=0), initial_epoch=2)[1]
    np.testing.assert_allclose(later, running_means(ROWS.batch(4).epoch(2)), 1e-5)


def check_lists_of_inputs(keras):
    inputs = [keras.Input((1,)), keras.Input((1,))]
    model = keras.Model(inputs, inputs[0] + inputs[1])
    model.compile(loss="mae")
    batches = ROWS.batch(4).map(lambda batch: [[batch[0], 2 * batch[0]], batch[1], None])
    assert model.evaluate(batches.prefetch(workers=0), verbose=0) == 3 * 5.5


if __name__ == "__main__":
    sys.modules["tensorflow"] = None
    check_epochs()
