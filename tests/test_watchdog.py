"""The thread that watches a worker looks when it is due, and only then."""

import subprocess
import sys
import time

from support import wait_until

from headrace.support.system.watchdog import Watchdog


def test_a_watchdog_looks_once_at_the_time_last_set():
    looks = []
    watchdog = Watchdog(lambda: looks.append(time.monotonic()))
    watchdog.arm(600)
    watchdog.arm(0.3)
    moved = time.monotonic()
    watchdog.arm(0.6)
    watchdog.arm(600, only_sooner=True)
    wait_until(lambda: looks and looks[-1] >= moved + 0.6)
    time.sleep(0.1)
    watchdog.stop()
    assert sum(look >= moved + 0.6 for look in looks) == 1


def test_an_alarm_that_rings_as_the_interpreter_exits_is_harmless():
    script = """if True:
        import time
        from headrace.support.system.watchdog import Watchdog
        class Slow:
            def __del__(self, sleep=time.sleep):
                self.watchdog.arm(0)
                sleep(0.2)
        import types, sys
        slow = sys.modules["last"] = types.ModuleType("last")
        slow.value = Slow()
        slow.value.watchdog = Watchdog(int)
        del slow
        time.sleep(0.05)"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
