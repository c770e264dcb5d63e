"""Run risky work in a child process, so that a hang, a crash or a memory bomb fails one request.

No child or grandchild outlives its parent, however the parent ends. Each child shares a process group
with a watchdog: a shell that waits for a pipe from the parent to close, and then kills the group. That
needs no help from a child stuck in native code. Linux's PR_SET_PDEATHSIG would not do: it misses
grandchildren, and fires when the thread that started the child ends.
"""

import contextlib
import math
import os
import pickle
import pkgutil
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from multiprocessing.connection import Connection, Pipe
from typing import Any, Literal

import psutil

from maple_core.errors import MapleError

_WATCHDOG = ("/bin/sh", "-c", "read line; kill -s KILL 0")
_POLL_SECONDS = 0.02
_EXIT_SECONDS = 5


@dataclass(frozen=True)
class Limits:
    """What one request may use. Unlike `seconds`, `cpu_seconds` does not depend on the machine's load."""

    seconds: float = math.inf
    cpu_seconds: float = math.inf
    memory_mb: float = math.inf


class ChildError(Exception):
    """A request got no reply. The message follows a subject: "took more than 5 s", "crashed (SIGSEGV)"."""

    def __init__(self, reason: Literal["timeout", "memory", "crash", "cancelled"], message: str) -> None:
        super().__init__(message)
        self.reason = reason


class ChildStartError(MapleError):
    """A `PythonChild` ended before it was ready: a fault of the installation, not of the request."""


class Child:
    """A program that reads requests from stdin and writes one reply to each on stdout.

    Every message follows its length, in four big-endian bytes. The program starts on the first request,
    and again on the request after a failure. Use a child from one thread at a time.
    """

    _replies_on_stdout = True

    def __init__(
        self,
        command: Sequence[str],
        limits: Limits,
        env: Mapping[str, str] | None = None,
        pass_fds: Sequence[int] = (),
    ) -> None:
        self._command, self._limits, self._env, self._pass_fds = command, limits, dict(env or {}), pass_fds
        self._cleanup = contextlib.ExitStack()
        self._running = self._used = False
        self.cancelled = threading.Event()
        """Set it from any thread to fail the current request, and all later ones."""

    def start(self) -> None:
        """Start the process unless it is running, without waiting for it to load."""
        if self._running:
            return
        enter = self._cleanup.enter_context
        watchdog = enter(subprocess.Popen(_WATCHDOG, stdin=subprocess.PIPE, process_group=0))
        self._connection, child_end = Pipe()
        enter(self._connection)
        with child_end:
            self._process = subprocess.Popen(
                self._command,
                stdin=child_end.fileno(),
                stdout=child_end.fileno() if self._replies_on_stdout else subprocess.DEVNULL,
                pass_fds=self._pass_fds,
                env=os.environ | self._env,
                process_group=watchdog.pid,  # This also leaves Ctrl-C for the parent to handle.
            )
        enter(self._process)
        self._cleanup.callback(_kill_group, watchdog.pid)
        self._running, self._used = True, False

    def close(self) -> None:
        """Kill the process and all that it started."""
        self._running = False
        self._cleanup.close()

    def request(self, message: bytes) -> bytes:
        """Send a message and return the reply. Raises ChildError."""
        self.start()
        used, self._used = self._used, True
        try:
            return self._exchange(message, self._limits)
        except ChildError as error:
            if error.reason == "memory" and used:  # Earlier requests may have left the memory behind.
                return self.request(message)
            raise

    def _exchange(self, message: bytes, limits: Limits) -> bytes:
        try:
            self._connection.send_bytes(message)
            self._wait_for_reply(limits)
            return self._connection.recv_bytes()
        except (EOFError, OSError, psutil.NoSuchProcess):
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(_EXIT_SECONDS)  # To report its own exit code, and not our SIGKILL.
            self.close()
            code = self._process.returncode
            names = {-number: number.name for number in signal.Signals}
            raise ChildError("crash", f"crashed ({names.get(code, f'exit code {code}')})") from None
        except BaseException:
            self.close()  # Or the next request would get this one's reply.
            raise

    def _wait_for_reply(self, limits: Limits) -> None:
        deadline, cpu_deadline = time.monotonic() + limits.seconds, None
        while not self._connection.poll(_POLL_SECONDS):
            if self.cancelled.is_set():
                raise ChildError("cancelled", "was cancelled")
            if time.monotonic() > deadline:
                raise ChildError("timeout", f"took more than {limits.seconds:g} s")
            process = psutil.Process(self._process.pid)
            if limits.memory_mb < math.inf and process.memory_info().rss > limits.memory_mb * 1e6:
                raise ChildError("memory", f"needed more than {limits.memory_mb:g} MB")
            if limits.cpu_seconds < math.inf:
                spent = sum(process.cpu_times()[:2])
                cpu_deadline = cpu_deadline or spent + limits.cpu_seconds
                if spent > cpu_deadline:
                    raise ChildError("timeout", f"took more than {limits.cpu_seconds:g} s")


class PythonChild(Child):
    """Calls a handler in another Python process. Arguments and results are pickled.

    `factory` names a class or function as `module:Name`, which only the child imports. Each new child
    calls it with `arguments`, outside the limits, to get the handler. An exception in the handler is a
    crash, so return expected failures as values.
    """

    _replies_on_stdout = False  # Libraries print there, so replies go back through stdin, a socket.

    def __init__(
        self,
        factory: str,
        *arguments: Any,
        limits: Limits,
        env: Mapping[str, str] | None = None,
        pass_fds: Sequence[int] = (),
    ) -> None:
        # The child finds the parent's modules, and -P keeps the current folder's files from shadowing them.
        path = {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
        super().__init__(
            [sys.executable, "-P", "-m", __name__, factory], limits, {**path, **(env or {})}, pass_fds
        )
        self._factory, self._arguments = factory, arguments

    def call(self, *arguments: Any) -> Any:
        """Return `handler(*arguments)`. Raises ChildError, or ChildStartError."""
        return pickle.loads(self.request(pickle.dumps(arguments)))

    def request(self, message: bytes) -> bytes:
        self.start()
        try:
            if not self._used:
                self._exchange(pickle.dumps(self._arguments), Limits())
        except ChildError as error:
            if error.reason == "cancelled":
                raise
            raise ChildStartError(
                f"The child process for {self._factory} {error} as it started. Any error of its own is "
                "above. Check that maple-pretrain and its extras are installed on every machine."
            ) from None
        return super().request(message)


@contextlib.contextmanager
def child_pool(children: Sequence[PythonChild]) -> Iterator[Callable[..., Future[Any]]]:
    """Yield `submit(*arguments)`, which runs `call` on an idle child. Leaving cancels unfinished calls."""
    idle = list(children)  # A stack, so that a child starts only if the others are busy.

    def call(*arguments: Any) -> Any:
        child = idle.pop()  # There are no more threads than children.
        try:
            return child.call(*arguments)
        finally:
            idle.append(child)

    threads = ThreadPoolExecutor(len(children))
    try:
        yield lambda *arguments: threads.submit(call, *arguments)
    finally:
        for child in children:
            child.cancelled.set()
        threads.shutdown(cancel_futures=True)
        for child in children:
            child.close()


def _kill_group(group: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):  # macOS refuses if only zombies are left.
        os.killpg(group, signal.SIGKILL)


def _serve(factory: str) -> None:
    connection = Connection(os.dup(0))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    handler = pkgutil.resolve_name(factory)(*connection.recv())
    connection.send("ready")
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            connection.send(handler(*connection.recv()))


if __name__ == "__main__":
    _serve(sys.argv[1])
