"""A child process that answers lines of JSON, and that may hang or crash without harming its parent."""

import contextlib
import json
import os
import signal
import subprocess
import threading
from collections.abc import Sequence
from typing import Any


class ChildError(Exception):
    """The child gave no answer. The next question starts a fresh one."""


class Child:
    """`group` gives the child a process group, so that its own children end with it."""

    def __init__(self, argv: Sequence[str], group: bool = False) -> None:
        self._argv, self._group = argv, group
        self._process: subprocess.Popen[bytes] | None = None

    @property
    def running(self) -> bool:
        return self._process is not None

    def ask(self, question: Any, seconds: float) -> Any:
        if self._process is None:
            self._process = subprocess.Popen(
                self._argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=self._group
            )
        process = self._process
        assert process.stdin and process.stdout
        late = threading.Event()

        def expire() -> None:
            late.set()
            self.kill()

        deadline = threading.Timer(seconds, expire)
        deadline.daemon = True
        deadline.start()
        try:
            process.stdin.write(json.dumps(question).encode() + b"\n")
            process.stdin.flush()
            answer = process.stdout.readline()
        except BrokenPipeError:
            answer = b""
        finally:
            deadline.cancel()
        if late.is_set() or not answer.endswith(b"\n"):
            self.close()
            raise ChildError(
                f"took over {seconds:.0f} s" if late.is_set() else f"crashed (status {process.returncode})"
            )
        return json.loads(answer)

    def kill(self) -> None:
        """Safe from any thread: a question in progress fails."""
        process = self._process
        if process is not None and process.returncode is None:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                (os.killpg if self._group else os.kill)(process.pid, signal.SIGKILL)

    def close(self) -> None:
        self.kill()
        process, self._process = self._process, None
        if process is not None:
            with contextlib.suppress(BrokenPipeError), process:
                pass  # Leaving the block closes the pipes and waits.
