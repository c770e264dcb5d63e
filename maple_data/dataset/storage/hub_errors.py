"""The hub client's errors: which to retry, how long to wait, and what to say without a signed URL."""

import json
import logging
import re
from collections.abc import Callable, Iterator
from typing import TypeVar

from huggingface_hub.errors import HfHubHTTPError
from huggingface_hub.utils import httpx, parse_ratelimit_headers

from maple_core.retries import RETRYABLE_STATUSES, with_retries

T = TypeVar("T")

_QUERY = re.compile(r"(https?://[^\s?'\"]+)\?[^\s'\"]+")
# The limit on commits gives its wait only in words.
_WAIT_IN_WORDS = re.compile(r"retry this action in (?:about )?(\d+) (minute|hour)")


def retry_hub(call: Callable[[], T], attempts: int = 6) -> T:
    return with_retries(call, _is_retryable, attempts, _requested_wait, describe)


def status_of(error: BaseException) -> int | None:
    """The HTTP status behind an error, however the client has wrapped it."""
    response = _response(error)
    return None if response is None else int(response.status_code)


def _is_retryable(error: BaseException) -> bool:
    if status := status_of(error):
        return status in RETRYABLE_STATUSES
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


def _requested_wait(error: BaseException) -> int:
    response = _response(error)
    if response is None:
        return 0
    limit = parse_ratelimit_headers(response.headers)
    if (after := response.headers.get("Retry-After", "")).isdecimal():
        return int(after)
    if response.status_code == 429 and limit and limit.remaining == 0:
        return limit.reset_in_seconds
    words = _WAIT_IN_WORDS.search(" ".join(map(str, _chain(error))))
    return int(words[1]) * (60 if words[2] == "minute" else 3600) if words else 0


def _unsigned(text: str) -> str:
    return _QUERY.sub(r"\1", text)


def _drop_signatures(record: logging.LogRecord) -> bool:
    record.msg, record.args = _unsigned(record.getMessage()), None
    return True


# The client logs the whole address of a request that it retries, and a storage address is signed.
for _name in ("huggingface_hub.utils._http", "huggingface_hub.file_download"):
    logging.getLogger(_name).addFilter(_drop_signatures)
