import contextlib
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from maple_core.children import ChildError, ChildStartError, Limits, PythonChild, child_pool
from tests.programs import descendants, is_running, wait_for

# A child whose handler is `eval`.
EVALUATOR = "functools:partial", eval
STUCK_IN_NATIVE_CODE = "__import__('re').match('(a*)*b', 'a' * 99)"


def evaluator(**limits):
    return contextlib.closing(PythonChild(*EVALUATOR, limits=Limits(**limits)))


def pid(child):
    return child.call("__import__('os').getpid()")


@pytest.mark.parametrize(
    ("code", "limits", "reason", "message"),
    [
        (STUCK_IN_NATIVE_CODE, {"seconds": 2}, "timeout", "took more than 2 s"),
        (STUCK_IN_NATIVE_CODE, {"cpu_seconds": 0.2}, "timeout", "took more than 0.2 s"),
        (f"b'x' * 10**8, {STUCK_IN_NATIVE_CODE}", {"memory_mb": 80}, "memory", "needed more than 80 MB"),
        ("__import__('os').abort()", {}, "crash", "crashed (SIGABRT)"),
        ("1 / 0", {}, "crash", "crashed (exit code 1)"),
    ],
)
def test_a_failure_costs_one_request(code, limits, reason, message):
    with evaluator(**limits) as child:
        first = psutil.Process(pid(child))
        with pytest.raises(ChildError) as error:
            child.call(code)
        assert (error.value.reason, str(error.value)) == (reason, message)
        assert not is_running(first) and child.call("6 * 7") == 42


def test_waiting_uses_no_cpu_time_and_printing_is_harmless():
    with evaluator(cpu_seconds=0.2) as child:
        assert child.call("print('noise', flush=True) or __import__('time').sleep(0.5) or 'done'") == "done"


def test_memory_left_by_an_earlier_request_does_not_fail_the_next():
    keep = "__import__('sys').argv.append(b'x' * 10**8) or __import__('time').sleep(0.2) or 'done'"
    with evaluator(memory_mb=180) as child:
        assert [child.call(keep), child.call(keep)] == ["done", "done"]


def test_a_child_that_cannot_start_is_named():
    with pytest.raises(ChildStartError, match="absent_package:Handler"):
        PythonChild("absent_package:Handler", limits=Limits()).call()


def test_a_child_outlives_the_thread_that_started_it():
    with evaluator() as child:
        with ThreadPoolExecutor(1) as thread:
            first = thread.submit(pid, child).result()
        time.sleep(0.1)
        assert pid(child) == first


def test_leaving_a_pool_ends_stuck_calls_and_leaves_nothing_open():
    before, files = set(descendants(os.getpid())), psutil.Process().num_fds()
    with child_pool([PythonChild(*EVALUATOR, limits=Limits()) for _ in range(2)]) as submit:
        stuck = submit(STUCK_IN_NATIVE_CODE)
        assert [job.result() for job in [submit(f"{n} + 1") for n in range(5)]] == [1, 2, 3, 4, 5]
    assert stuck.exception().reason == "cancelled"
    assert set(descendants(os.getpid())) <= before and psutil.Process().num_fds() <= files


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_no_child_or_grandchild_outlives_its_parent(number):
    code = f"__import__('subprocess').Popen(['sleep', '600']), {STUCK_IN_NATIVE_CODE}"
    program = (
        "from maple_core.children import Limits, PythonChild\n"
        f"PythonChild('functools:partial', eval, limits=Limits()).call({code!r})"
    )
    with subprocess.Popen([sys.executable, "-c", program]) as parent:
        try:
            wait_for(lambda: descendants(parent.pid, "sleep 600"))
            family = descendants(parent.pid)
        finally:
            parent.send_signal(number)
    wait_for(lambda: not any(map(is_running, family)), 30)


def test_cancelling_a_child_as_it_starts_is_no_fault_of_the_installation():
    with contextlib.closing(PythonChild("time:sleep", 600, limits=Limits())) as child:
        child.cancelled.set()
        with pytest.raises(ChildError, match="was cancelled"):
            child.call()
