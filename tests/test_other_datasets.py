"""hr.source on real Hugging Face and torch datasets."""

import os

import numpy as np
import pytest
from support import load

import headrace as hr

os.environ.setdefault("HF_HUB_OFFLINE", "1")
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")

datasets = pytest.importorskip("datasets")
torch = pytest.importorskip("torch")
pytestmark = pytest.mark.framework


def table(count=1000):
    return datasets.Dataset.from_dict({"id": range(count), "text": list(map(str, range(count)))})


@pytest.mark.parametrize("wrap", [lambda d: d, lambda d: torch.utils.data.Subset(d, range(1000))])
def test_many_rows_are_asked_for_at_once(wrap):
    asked = []
    rows = table().with_transform(lambda batch: asked.append(len(batch["id"])) or batch)
    batches = list(hr.source(wrap(rows)).shuffle().batch(100))
    assert sorted(np.concatenate([batch["id"] for batch in batches])) == list(range(1000))
    assert sum(asked) == 1000
    assert min(asked) >= 100


def test_a_torch_dataset_with_batched_reads_gets_no_single_ones():
    class Squares(torch.utils.data.Dataset):
        def __len__(self):
            return 100

        def __getitem__(self, index):
            raise AssertionError("a single read")

        def __getitems__(self, indices):
            return [index**2 for index in indices]

    subset = torch.utils.data.Subset(Squares(), range(0, 100, 2))
    assert list(hr.source(subset)) == [i**2 for i in range(0, 100, 2)]


def test_a_torch_dataset_without_them():
    pairs = torch.utils.data.TensorDataset(torch.arange(4), torch.ones(4, 2))
    torch.testing.assert_close(list(hr.source(pairs).batch(4)), [pairs.tensors])


@pytest.mark.parametrize("form", [None, "numpy", "torch", "arrow"])
def test_rows_are_those_of_the_dataset_in_each_format(form):
    rows = table(20).with_format(form)
    assert list(map(repr, hr.source(rows))) == [repr(rows[i]) for i in range(20)]


def test_a_dataset_on_disk_is_read_by_workers(tmp_path):
    table(50).save_to_disk(tmp_path)
    rows = datasets.load_from_disk(tmp_path)
    assert load(hr.source(rows), workers=2) == list(rows)


def test_an_iterable_dataset_is_a_stream():
    assert list(hr.source(table(20).to_iterable_dataset())) == list(table(20))
