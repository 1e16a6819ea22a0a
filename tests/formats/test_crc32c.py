import platform

import numpy as np
import pytest
from tfrecord_writer import crc32c

from headrace.formats import _records

IMPLEMENTATIONS = _records.crc32c_implementations()


@pytest.mark.parametrize("implementation", IMPLEMENTATIONS)
def test_known_values(implementation):
    assert _records.crc32c(b"", implementation=implementation) == 0
    assert _records.crc32c(b"123456789", implementation=implementation) == 0xE3069283


@pytest.mark.parametrize("implementation", IMPLEMENTATIONS)
def test_sizes_around_every_stripe(implementation):
    data = np.random.default_rng(0).bytes(10_000)
    for size in [*range(400), *range(3064, 3081), 3072 + 192, 6144, 10_000]:
        assert _records.crc32c(data[:size], implementation=implementation) == crc32c(data[:size])


def test_the_processors_instruction_comes_first():
    hardware = {"x86_64": ["sse4.2"], "aarch64": ["armv8"], "arm64": ["armv8"]}
    assert [*hardware.get(platform.machine(), []), "portable"] == IMPLEMENTATIONS


def test_an_unknown_implementation_is_refused():
    with pytest.raises(ValueError, match="no such implementation"):
        _records.crc32c(b"", implementation="abacus")
