import time

import pytest

from maple_core.retries import with_retries


@pytest.fixture
def waits(monkeypatch):
    asked = []
    monkeypatch.setattr(time, "sleep", asked.append)
    return asked


def failing(*errors):
    remaining = list(errors)

    def call():
        if remaining:
            raise remaining.pop(0)
        return "done"

    return call


def is_timeout(error):
    return isinstance(error, TimeoutError)


def test_waits_double_until_the_call_works(waits):
    assert with_retries(failing(*[TimeoutError()] * 3), is_timeout) == "done"
    assert waits == [1, 2, 4]


def test_a_requested_wait_is_obeyed_up_to_about_an_hour(waits):
    call = failing(TimeoutError(30), TimeoutError(10**6))
    with_retries(call, is_timeout, requested_wait=lambda error: error.args[0])
    assert waits == [30, 3700]


def test_the_last_error_is_raised_and_only_real_waits_are_announced(waits, caplog):
    with pytest.raises(TimeoutError, match="second"):
        with_retries(failing(TimeoutError("first"), TimeoutError("second")), is_timeout, attempts=2)
    assert waits == [1]
    assert "first" in caplog.text and "second" not in caplog.text


def test_another_error_is_not_retried(waits):
    with pytest.raises(KeyError):
        with_retries(failing(KeyError()), is_timeout)
    assert waits == []
