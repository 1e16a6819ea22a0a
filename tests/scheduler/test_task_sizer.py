"""Tasks follow a lasting change in the work's cost, and not a single pause."""

import pytest

from headrace.scheduler.flow.task_sizer import TaskSizer
from headrace.scheduler.flow.tuning import Tuning

WORKERS = 3


def size_after(sizer, seconds_per_input, tasks=1):
    for _ in range(tasks):
        size = sizer.split_size(10**9, 10**9)
        sizer.record(size, size, size * seconds_per_input, size)
    return sizer.split_size(10**9, 10**9)


@pytest.fixture
def sizer():
    sizer = TaskSizer(Tuning(), lambda: WORKERS)
    assert size_after(sizer, 1e-4, tasks=12) == pytest.approx(200, abs=2)
    return sizer


def test_a_pause_of_all_workers_leaves_tasks_as_they_were(sizer):
    for _ in range(2):
        assert size_after(sizer, 1e-2, tasks=WORKERS) == pytest.approx(200, abs=4)
        assert size_after(sizer, 1e-4) == pytest.approx(200, abs=4)


def test_work_that_stays_slow_shrinks_them(sizer):
    assert size_after(sizer, 1e-2, tasks=WORKERS + 1) < 40


def test_a_slow_first_task_is_believed():
    assert size_after(TaskSizer(Tuning(), lambda: WORKERS), 1.0) == 1
