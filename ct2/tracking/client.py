"""Connects to an MLflow store, and handles its errors."""

import contextlib
import os
import re
from collections.abc import Callable, Iterator

import mlflow
import requests
import sqlalchemy
import tenacity
from mlflow import MlflowClient
from mlflow.exceptions import MlflowException, RestException

from ct2.console import print_message
from ct2.errors import CT2Error

_RETRY_TIMEOUT = 15 * 60  # seconds
# MLflow gives most HTTP errors the code INTERNAL_ERROR, and keeps their status only in the message.
_STATUS_IN_MESSAGE = re.compile(r"(?:failed with error code|too many) (\d{3})\b")


class TrackingUnavailableError(CT2Error):
    """A transient failure: the server did not respond, or it is busy."""


class TrackingBusyError(TrackingUnavailableError):
    """The server responded with HTTP 408, 429 or 5xx."""


class TrackingRejectedError(CT2Error):
    """MLflow refused the request, so a retry would fail too."""


def create_client(uri: str) -> MlflowClient:
    if uri.startswith("sqlite:///"):
        os.makedirs(os.path.dirname(os.path.abspath(uri.removeprefix("sqlite:///"))), exist_ok=True)
    mlflow.set_tracking_uri(uri)  # MLflow's artifact code reads these, not the client's
    mlflow.set_registry_uri(uri)
    with translate_errors():
        return MlflowClient(uri, uri)


@contextlib.contextmanager
def translate_errors() -> Iterator[None]:
    try:
        yield
    except (MlflowException, requests.RequestException, sqlalchemy.exc.SQLAlchemyError) as error:
        uri, reason = mlflow.get_tracking_uri(), str(error).strip().partition("\n")[0][:300]
        status = _get_http_status(error)
        if status and status < 500 and status not in (408, 429):
            raise TrackingRejectedError(f"MLflow at {uri}: {reason}") from None
        kind = TrackingBusyError if status else TrackingUnavailableError
        raise kind(f"MLflow at {uri} is unavailable ({reason})") from None


@contextlib.contextmanager
def warn_on_rejection(subject: str) -> Iterator[None]:
    """Continues after a rejected request, so that logging `subject` cannot fail a stage."""
    try:
        with translate_errors():
            yield
    except TrackingRejectedError as error:
        print_message(f"warning: could not log {subject}: {error}")


def retry_request[Value](call: Callable[[], Value], is_first_request: bool = False) -> Value:
    """Retries `call` every 2 s after a transient failure; times out after 900 s.

    With `is_first_request`, a server that does not respond fails at once: its address may be wrong.
    """
    kind = TrackingBusyError if is_first_request else TrackingUnavailableError
    retrying = tenacity.Retrying(
        retry=tenacity.retry_if_exception_type(kind),
        stop=tenacity.stop_after_delay(_RETRY_TIMEOUT),
        wait=tenacity.wait_fixed(2),
        before_sleep=_announce_retry,
        reraise=True,
    )
    return retrying(translate_errors()(call))


def find_entity[Entity](get_entity: Callable[[], Entity]) -> Entity | None:
    """Returns None if the run or the model that `get_entity` requests does not exist."""
    try:
        return get_entity()
    except MlflowException as error:
        if error.error_code != "RESOURCE_DOES_NOT_EXIST":
            raise
        return None


def _get_http_status(error: Exception) -> int | None:
    """Returns None if there was no response."""
    if isinstance(error, requests.HTTPError) and error.response is not None:
        return error.response.status_code
    if isinstance(error, RestException) and "error_code" not in error.json:
        return 400  # a proxy's JSON; after a transient status, MLflow raises another exception
    if isinstance(error, MlflowException) and error.error_code != "INTERNAL_ERROR":
        return error.get_http_status_code()
    match = _STATUS_IN_MESSAGE.search(str(error))
    return int(match[1]) if match else None


def _announce_retry(state: tenacity.RetryCallState) -> None:
    if state.attempt_number == 1 and state.outcome:
        minutes = _RETRY_TIMEOUT // 60
        print_message(f"{state.outcome.exception()}; retrying for up to {minutes} minutes")
