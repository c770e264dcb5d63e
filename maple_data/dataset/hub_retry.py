"""Waiting out the hub's rate limits and passing failures, without printing a signed URL."""

import json
import logging
import re
import time
from collections.abc import Callable, Iterator
from typing import TypeVar

from huggingface_hub.errors import HfHubHTTPError
from huggingface_hub.utils import httpx, parse_ratelimit_headers

from maple_core.terminal import duration

logger = logging.getLogger(__name__)

T = TypeVar("T")

_PASSING_STATUSES = (408, 429, 500, 502, 503, 504)
_LONGEST_WAIT = 3700
_QUERY = re.compile(r"(https?://[^\s?'\"]+)\?[^\s'\"]+")
# The limit on commits gives its wait only in words.
_WAIT_IN_WORDS = re.compile(r"retry this action in (?:about )?(\d+) (minute|hour)")


def with_retries(call: Callable[[], T], attempts: int = 6) -> T:
    """Call again after a failure that may pass, waiting as long as the hub asks or else ever longer."""
    for attempt in range(attempts - 1):
        try:
            return call()
        except Exception as error:
            if not may_pass(error):
                raise
            wait = _asked_wait(error) or 2**attempt
            logger.warning("%s. Trying again in %s.", describe(error).capitalize(), duration(wait))
            time.sleep(wait)
    return call()


def status_of(error: BaseException) -> int | None:
    """The HTTP status behind an error, however the client has wrapped it."""
    response = _response(error)
    return None if response is None else int(response.status_code)


def may_pass(error: BaseException) -> bool:
    if status := status_of(error):
        return status in _PASSING_STATUSES
    # The client parses some answers before it looks at their status, and a proxy's error page is not JSON.
    return any(isinstance(link, httpx.TransportError | json.JSONDecodeError) for link in _chain(error))


def describe(error: BaseException) -> str:
    """What went wrong, as a clause."""
    links = list(_chain(error))
    for link in links:
        if isinstance(link, HfHubHTTPError):
            status = link.response.status_code
            said = "rate limit" if status == 429 else link.server_message or link.response.reason_phrase
            return _unsigned(f"the hub answered {status} ({said})")
        if isinstance(link, httpx.TransportError):
            return _unsigned(f"the connection to the hub failed ({link})")
    return _unsigned(str(links[-1]).strip().partition("\n")[0])


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__


def _response(error: BaseException) -> httpx.Response | None:
    return next((link.response for link in _chain(error) if isinstance(link, HfHubHTTPError)), None)


def _asked_wait(error: BaseException) -> int:
    response = _response(error)
    if response is None:
        return 0
    limit = parse_ratelimit_headers(response.headers)
    if (after := response.headers.get("Retry-After", "")).isdecimal():
        seconds = int(after)
    elif response.status_code == 429 and limit and limit.remaining == 0:
        seconds = limit.reset_in_seconds
    elif words := _WAIT_IN_WORDS.search(" ".join(map(str, _chain(error)))):
        seconds = int(words[1]) * (60 if words[2] == "minute" else 3600)
    else:
        seconds = 0
    return min(seconds, _LONGEST_WAIT)


def _unsigned(text: str) -> str:
    return _QUERY.sub(r"\1", text)


def _drop_signatures(record: logging.LogRecord) -> bool:
    record.msg, record.args = _unsigned(record.getMessage()), None
    return True


# The client logs the whole address of a request that it retries, and a storage address is signed.
for _name in ("huggingface_hub.utils._http", "huggingface_hub.file_download"):
    logging.getLogger(_name).addFilter(_drop_signatures)
