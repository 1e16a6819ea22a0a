"""A worker's process: the main thread runs user code, and another listens while it waits."""

import contextlib
import faulthandler
import gc
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable
from typing import Any

from headrace.executors.process import shipping
from headrace.executors.process.channel import Channel
from headrace.executors.process.codec import SharedCodec
from headrace.executors.process.launch_messages import Setup, Spawn
from headrace.executors.process.mailbox import SocketMailbox
from headrace.executors.program.modules import logs
from headrace.executors.program.replica import Replica, Unopened
from headrace.graph.context.scope import Scope, set_process_scope
from headrace.protocol.messages import Ready
from headrace.support import _native
from headrace.worker.loop import Interrupted, Worker

# How long a step may go on after the loader has closed.
PATIENCE_SECONDS = 0.1

# Blocks are thousands of short-lived containers, which need no collector to free them.
GC_THRESHOLD = 50_000


def open_memory(setup: Setup, region: int) -> SharedCodec:
    gc.set_threshold(GC_THRESHOLD)
    if not any(name.startswith(("MALLOC_", "GLIBC_TUNABLES")) for name in os.environ):
        _native.keep_freed_memory()
    with contextlib.suppress(Exception):  # there may be no stderr
        faulthandler.enable()
        sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    return SharedCodec(_native.Memory(setup.memory, region, *setup.layout), setup.layout)


def main(
    setup: Setup, spawn: Spawn, connection: socket.socket, say_cleaning_up: Callable[[], None]
) -> None:
    os.set_inheritable(connection.fileno(), False)
    channel = Channel(connection)
    scope = Scope(spawn.worker)
    set_process_scope(scope)
    worker = Worker(scope, open_memory(setup, spawn.region), channel.send)
    replica, incoming = Replica(in_pool=True), shipping.Incoming(channel)
    if setup.given is None:
        worker.before_task = replica.draws.before_task
        logs.send_through(channel.send)
    else:
        worker.load(setup.given[1], lambda: channel.send(Ready()))

    def interrupt(*_: object) -> None:
        if worker.in_step:
            say_cleaning_up()
            raise Interrupted

    def handle(message: Any) -> None:
        if isinstance(message, shipping.Attach):
            incoming.attach(message)
        elif isinstance(message, shipping.Load):
            unopened = Unopened(replica, message.shipment, incoming.files_of(message).copy)
            worker.load(unopened.programs, lambda: channel.send(Ready()))
        else:
            worker.handle(message)

    def stop() -> None:
        logs.send_through(None)
        worker.stop(on_clean_up=say_cleaning_up)

    mailbox = SocketMailbox(channel, handle, stop)
    worker.mailbox = mailbox
    worker.follow_the_coordinators_pace()

    def listen() -> None:
        mailbox.listen()
        # An exception lets a generator that sleeps or loops still run its `finally`.
        time.sleep(PATIENCE_SECONDS)
        if worker.in_step:
            signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGURG)

    signal.signal(signal.SIGURG, interrupt)
    threading.Thread(target=listen, name="headrace-listener", daemon=True).start()
    with scope, contextlib.suppress(Interrupted):
        worker.serve()
