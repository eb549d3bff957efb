"""The default thread count, and the parallel map."""

import contextlib
import threading

import pytest

from gpuweights.core.threads import get_cgroup_cpu_limit, map_in_order


@pytest.mark.parametrize(
    ("files", "core_count"),
    [
        ({"cpu.max": "250000 100000"}, 3),
        ({"cpu.max": "max 100000"}, None),
        ({"cpu/cpu.cfs_quota_us": "100000", "cpu/cpu.cfs_period_us": "100000"}, 1),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, None),
    ],
)
def test_cgroup_cpu_limit_rounds_quota_up(files, core_count, tmp_path):
    (tmp_path / "cpu").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text + "\n")
    assert get_cgroup_cpu_limit(tmp_path) == core_count


def test_map_in_order_raises_error_of_earlier_item_that_fails_later():
    later_has_failed = threading.Event()

    def fail(index):
        if index == 0:
            assert later_has_failed.wait(60)
        later_has_failed.set()
        raise ValueError(index)

    with pytest.raises(ValueError, match="0"):
        list(map_in_order(fail, [0, 1], 2))


def test_map_in_order_bounds_lookahead_and_joins_threads_on_close():
    started, thread_count = [], threading.active_count()
    with contextlib.closing(map_in_order(started.append, range(100), 2, 3)) as results:
        next(results)
        assert threading.active_count() > thread_count
    assert threading.active_count() == thread_count
    assert set(started) <= {0, 1, 2, 3}
