"""Units follow a lasting change in the work's cost, and not a single pause."""

import pytest

from headrace.scheduler.flow.task_sizer import TaskSizer

WORKERS = 3


def size_after(pace, seconds_per_input, units=1):
    for _ in range(units):
        size = pace.unit_size(10**9, 10**9)
        pace.record(size, size, size * seconds_per_input, size)
    return pace.unit_size(10**9, 10**9)


@pytest.fixture
def pace():
    pace = TaskSizer()
    pace.restart(WORKERS)
    assert size_after(pace, 1e-4, units=12) == pytest.approx(200, abs=2)
    return pace


def test_a_pause_of_all_workers_leaves_units_as_they_were(pace):
    for _ in range(2):
        assert size_after(pace, 1e-2, units=WORKERS) == pytest.approx(200, abs=4)
        assert size_after(pace, 1e-4) == pytest.approx(200, abs=4)


def test_work_that_stays_slow_shrinks_them(pace):
    assert size_after(pace, 1e-2, units=WORKERS + 1) < 40


def test_a_slow_first_unit_is_believed():
    assert size_after(TaskSizer(), 1.0) == 1
