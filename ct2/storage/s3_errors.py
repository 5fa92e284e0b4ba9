"""Converts S3 errors to OSError, and retries the requests that the store could not serve."""

import contextlib
import errno
import re
from collections.abc import Callable, Iterator

import tenacity
from botocore import exceptions

from ct2.storage.files import StorageUnavailableError

RETRY_TIMEOUT = 120  # seconds
_ERRNOS = {403: errno.EACCES, 404: errno.ENOENT, 412: errno.EEXIST, 501: errno.ENOSYS}
_TRANSIENT_STATUSES = (408, 429, 500, 502, 503, 504)
_TRANSIENT_CODES = (
    "InternalError",
    "RequestTimeout",
    "SlowDown",
)  # some come with status 200 or 400
_TRANSIENT_PYARROW_ERROR = re.compile(
    r"AWS Error (SLOW_DOWN|THROTTLING|SERVICE_UNAVAILABLE|INTERNAL_FAILURE|NETWORK_CONNECTION"
    rf"|REQUEST_TIMEOUT|UNKNOWN \(HTTP status ({'|'.join(map(str, _TRANSIENT_STATUSES))}))"
)


def send_request[Value](uri: str, request: Callable[[], Value]) -> Value:
    """Retries `request` after a server error or a broken response, for up to RETRY_TIMEOUT.

    A failure to connect gets only boto3's own retries, because the endpoint may be misspelled.
    """
    retrying = tenacity.Retrying(
        retry=tenacity.retry_if_exception(_is_server_error),
        stop=tenacity.stop_after_delay(RETRY_TIMEOUT),
        wait=tenacity.wait_random_exponential(max=10),
        reraise=True,
    )
    with _translate_errors(uri):
        return retrying(request)


def is_storage_outage(error: BaseException) -> bool:
    """Also recognizes the errors of pyarrow, which Ray Train uses for its own files."""
    is_pyarrow_outage = bool(_TRANSIENT_PYARROW_ERROR.search(str(error)))
    return isinstance(error, StorageUnavailableError) or is_pyarrow_outage


def _is_server_error(error: BaseException) -> bool:
    if isinstance(error, exceptions.ClientError):
        status, code = _get_status_and_code(error)
        return status in _TRANSIENT_STATUSES or code in _TRANSIENT_CODES
    return isinstance(error, exceptions.HTTPClientError | exceptions.IncompleteReadError)


def _get_status_and_code(error: exceptions.ClientError) -> tuple[int, str]:
    status = error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
    return status, error.response.get("Error", {}).get("Code", "")


@contextlib.contextmanager
def _translate_errors(uri: str) -> Iterator[None]:
    try:
        yield
    except (exceptions.BotoCoreError, exceptions.ClientError) as error:
        if _is_server_error(error) or isinstance(error, exceptions.ConnectionError):
            raise StorageUnavailableError(errno.EIO, str(error), uri) from None
        number = errno.EIO
        if isinstance(error, exceptions.ClientError):
            status, code = _get_status_and_code(error)
            is_conflict = code == "ConditionalRequestConflict"
            number = errno.EEXIST if is_conflict else _ERRNOS.get(status, number)
        raise OSError(number, str(error), uri) from None  # OSError selects the subclass
