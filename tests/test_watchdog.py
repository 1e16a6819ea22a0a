"""The threads that watch a worker keep off the GIL until they are needed, and no longer."""

import socket
import subprocess
import sys
import threading
import time

import pytest
from support import wait_until

from headrace.executors.process.channel import Channel
from headrace.executors.process.mailbox import SocketMailbox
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


@pytest.fixture
def post():
    near, far = map(Channel, socket.socketpair())
    handled = []
    mailbox = SocketMailbox(
        near, lambda m: handled.append((m, threading.current_thread())), lambda: None
    )
    listener = threading.Thread(target=mailbox.listen)
    listener.start()
    yield far, mailbox, handled, listener
    far.hang_up()
    mailbox.hold(0)
    listener.join()
    near.socket.close()
    far.socket.close()


def test_held_messages_wait_to_be_collected(post):
    sender, mailbox, handled, _ = post
    mailbox.hold(600)
    sender.send("first", "second")
    time.sleep(0.1)
    assert handled == []
    mailbox.collect()
    assert handled == [(text, threading.current_thread()) for text in ("first", "second")]


@pytest.mark.parametrize("seconds", [0, 0.05])
def test_the_listener_takes_messages_once_the_hold_ends(post, seconds):
    sender, mailbox, handled, listener = post
    mailbox.hold(600)
    sender.send("late")
    mailbox.hold(seconds)
    wait_until(lambda: handled)
    assert handled == [("late", listener)]


def test_a_hang_up_does_not_wait_for_the_hold(post):
    sender, mailbox, _, listener = post
    mailbox.hold(600)
    sender.hang_up()
    wait_until(lambda: not listener.is_alive())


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
