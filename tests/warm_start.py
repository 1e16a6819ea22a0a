"""A pytest plugin that spares each process-mode loader the start of a new interpreter.

A loader runs `python -c ...` to start its launcher, and then each worker imports the test's module,
and pytest with it. That takes a second of processor time, in over a thousand tests. So each pytest
process keeps one interpreter that has made those imports, and a fork of it runs the loader's
command, with the loader's descriptors, environment and folder. All that follows is unchanged: real
processes, real shared memory, and a program that is sent to them.

Interpreters are started anew for tests marked `cold_start`, for every script that a test runs, and
for all tests with HEADRACE_SLOW.
"""

import contextlib
import gc
import importlib
import os
import pickle
import signal
import socket
import subprocess
import sys

import psutil
import pytest

# Libraries that start no thread. The tests' own modules are the user's program, which workers
# must import for themselves.
PRELOADED = ["asyncio", "cloudpickle", "numpy", "numpy.random", "PIL.Image", "unittest.mock"]
LAUNCHER = "headrace.executors.process.launcher"

MOST_REQUEST_BYTES = 1 << 17
MOST_DESCRIPTORS = 16
STANDARD_OUTPUTS = (1, 2)


class WarmInterpreter:
    def __init__(self):
        self._requests, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        code = f"import sys; sys.path[:] = {sys.path!r}; import warm_start; warm_start.serve()"
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-c", code],
                stdin=theirs,
                env={"PYTHONHASHSEED": "0", **os.environ},  # as a loader sets it
                start_new_session=True,
            )

    def run(self, command, environment, descriptors):
        """Each request has its own socket for the reply, so that any thread may make one."""
        numbers = [*STANDARD_OUTPUTS, *descriptors]
        request = pickle.dumps((command, environment, os.getcwd(), numbers))  # noqa: PTH109
        own, theirs = socket.socketpair()
        with own:
            with theirs:
                socket.send_fds(self._requests, [request], [theirs.fileno(), *numbers])
            return Fork(int(own.recv(32)))

    def close(self):
        self._requests.close()
        self._process.kill()
        self._process.wait()


class Fork:
    """What a loader uses of a `subprocess.Popen`."""

    def __init__(self, pid):
        self.pid, self.returncode = pid, None
        self._process = psutil.Process(pid)

    def send_signal(self, number):
        with contextlib.suppress(psutil.NoSuchProcess):
            self._process.send_signal(number)

    def kill(self):
        self.send_signal(signal.SIGKILL)

    def wait(self):
        """Only its parent learns the exit status. A test of that needs a cold start."""
        if self.returncode is None:
            self._process.wait()
            self.returncode = 0
        return self.returncode


def serve():
    """Forks for each request on standard input, until pytest hangs up."""
    for name in (*PRELOADED, LAUNCHER):
        importlib.import_module(name)
    headrace = sys.modules["headrace"]
    for name in headrace.__all__:
        getattr(headrace, name)
    gc.freeze()
    signal.signal(signal.SIGCHLD, reap)
    requests = socket.socket(fileno=0)
    while True:
        request, received, _, _ = socket.recv_fds(requests, MOST_REQUEST_BYTES, MOST_DESCRIPTORS)
        if not request:
            return None
        if not os.fork():
            requests.detach()
            return become(*pickle.loads(request), *received)
        for descriptor in received:
            os.close(descriptor)


def reap(*_):
    with contextlib.suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass


def become(command, environment, folder, numbers, reply, *received):
    """Makes this process what `subprocess.Popen` would have started."""
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    os.setsid()
    os.write(reply, b"%d" % os.getpid())
    os.close(reply)
    # They go out of the way first, since one may have arrived with the number that another needs.
    targets = dict(zip([0, *numbers], [os.open(os.devnull, os.O_RDONLY), *received], strict=True))
    spare = max(*targets, *targets.values()) + 1
    for offset, descriptor in enumerate(targets.values()):
        os.dup2(descriptor, spare + offset)
        os.close(descriptor)
    for offset, number in enumerate(targets):
        os.dup2(spare + offset, number)
        os.close(spare + offset)
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    _, flag, code, *arguments = command
    sys.argv = [flag, *arguments]
    exec(code, {"__name__": "__main__"})


@pytest.fixture(scope="session")
def warm_interpreter():
    with contextlib.closing(WarmInterpreter()) as interpreter:
        yield interpreter


@pytest.fixture(autouse=True)
def warm_start(request):
    is_cold = "HEADRACE_SLOW" in os.environ or request.node.get_closest_marker("cold_start")
    if is_cold or sys.platform != "linux":
        yield
        return
    interpreter = request.getfixturevalue("warm_interpreter")

    class Popen(subprocess.Popen):
        def __new__(cls, args, *others, **options):
            if isinstance(args, list) and args[1:2] == ["-c"] and f"{LAUNCHER} import" in args[2]:
                return interpreter.run(args, options["env"], options["pass_fds"])
            return super().__new__(cls)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(subprocess, "Popen", Popen)
        yield
