"""Bounded retries within a deadline, and errors that carry no text."""

import logging
import random
import time
from collections.abc import Callable
from typing import Any, TypeVar

from langgraph.errors import GraphBubbleUp

from evodefense.errors import ModelError
from evodefense.steps import Procedure, pause

T = TypeVar("T")
log = logging.getLogger("evodefense")

FILTERED = "content filter"
TIMED_OUT = "timed out"
_AGAIN = {TIMED_OUT, "connection failed", "empty reply", "unparsable reply", "unparsable score"}
_FILTER_CODES = {"content_filter", "content_policy_violation", "invalid_prompt"}
_HINTS = {401: " (check the API key)", 403: " (check the API key)", 404: " (check the model name)"}


def http_error(status: int, code: Any = None, retry_after: str | None = None) -> ModelError:
    if str(code) in _FILTER_CODES:
        return ModelError(FILTERED)
    return ModelError(
        f"HTTP {status}{_HINTS.get(status, '')}", status=status, retry_after=retry_after or ""
    )


def describe(error: Exception) -> ModelError:
    """Keep an exception's kind and drop its message, which may quote a draft."""
    if isinstance(error, ModelError):
        return ModelError(error.kind, status=error.status, retry_after=error.retry_after)
    names = " ".join(kind.__name__ for kind in type(error).__mro__)
    if "ContentFilter" in names:
        return ModelError(FILTERED)
    if isinstance(status := getattr(error, "status_code", None), int):
        headers = getattr(getattr(error, "response", None), "headers", None) or {}
        return http_error(status, getattr(error, "code", None), headers.get("retry-after"))
    if "Timeout" in names:
        return ModelError(TIMED_OUT)
    # A client that outlives its event loop fails once for each connection that it kept open.
    if "Connect" in names or error.args == ("Event loop is closed",):
        return ModelError("connection failed")
    return ModelError(f"raised {type(error).__name__}")


def _wait(failure: ModelError, attempt: int) -> float | None:
    """Seconds until another try, or None if one would not help."""
    status = failure.status or 0
    if not (failure.kind in _AGAIN or status in {408, 429} or status >= 500):
        return None
    if failure.retry_after.isdecimal():
        return float(failure.retry_after)
    return 0.2 * 2.0**attempt * random.uniform(0.5, 1.5) if status or "conn" in failure.kind else 0


def attempt(
    role: str,
    procedure: Callable[[float], Procedure[T]],
    *,
    timeout: float,
    deadline: float,
    retries: int,
) -> Procedure[T]:
    """Run `procedure(seconds allowed)` until it succeeds, or raise a text-free `ModelError`."""
    failure = ModelError(TIMED_OUT)
    for tries in range(retries + 1):
        if (left := deadline - time.monotonic()) <= 0:
            break
        try:
            return (yield from procedure(min(timeout, left)))
        except GraphBubbleUp:
            raise
        except Exception as error:
            if isinstance(error, ModelError) and error.role:
                raise  # another role's failure, which has had its own tries
            failure = describe(error)
        wait = _wait(failure, tries)
        log.warning("The %s failed: %s", role, failure.kind)
        if wait is None or tries == retries or time.monotonic() + wait >= deadline:
            break
        yield pause(wait)
    failure.role = role
    raise failure
