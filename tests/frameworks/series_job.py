"""Windows of a filtered time series, whose label an LSTM can learn."""

import numpy as np

import headrace as hr

FEATURES = {"features": hr.Feature("float32", (132,)), "label": hr.Feature("float32", (1,))}


def windows(folder):
    """Batches of (32, 64, 130) rows and their (32, 64, 1) labels, from TFRecord files."""
    rng = np.random.default_rng(0)
    features = rng.normal(size=(1200, 132)).astype("f4")
    labels = np.where(features[:, 2:10].sum(1) > 0, 4, 3).astype("f4")
    labels[200:700] = 0
    records = hr.arrays({"features": features, "label": labels[:, None]})
    hr.write_tfrecord(records, folder / "series.tfrecord")
    rows = (
        hr.tfrecord(folder / "series*", FEATURES)
        .map(lambda r: (r["features"][2:], r["label"]))
        .filter(lambda xy: xy[1][0] in (3, 4))
        .map(lambda xy: (xy[0], xy[1] - 3))
    )
    return rows.window(64, shift=1, drop_remainder=True).batch(32)
