"""Errors that are reported to the user as one message, without a traceback."""

import re
from collections.abc import Iterator
from contextlib import contextmanager


class CT2Error(Exception):
    """A failure that the user can fix."""

    exit_status = 1

    def __str__(self) -> str:
        return redact_credentials(super().__str__())


class UsageError(CT2Error):
    """Invalid arguments or configuration: an unknown key, a missing source, a bad value."""

    exit_status = 2


class PhotoError(CT2Error):
    """One file cannot be read or written. The rest of the batch continues."""


# Matches up to the last @, because secret keys often contain an unescaped / or @.
_USERINFO = re.compile(r"(?<=://)(?:[^\s/:@]*:\S*|[^\s/:@]+)@")
_SECRET_QUERY = re.compile(
    r"(?i)([?&;][\w.-]*(?:secret|token|pass|pwd|key|sig|credential)[\w.-]*=)[^&;\s'\"]+"
)


def redact_credentials(text: str) -> str:
    """Removes the user info and the secret query values from every URI in `text`."""
    return _SECRET_QUERY.sub(r"\1REDACTED", _USERINFO.sub("", text))


def check_format_version(version: int, latest_version: int, origin: object) -> None:
    if version > latest_version:
        message = f"{origin} has format version {version}, from a newer ct2; upgrade to open it"
        raise CT2Error(message)


@contextmanager
def require_extra(extra: str) -> Iterator[None]:
    """Converts a ModuleNotFoundError to a CT2Error that gives the install command for `extra`."""
    try:
        yield
    except ModuleNotFoundError as error:
        problem = f"this feature requires the `{extra}` extra ({error.name} is not installed)"
        raise CT2Error(
            f'{problem}. In the ct2 checkout, with Python 3.14, run: pip install ".[{extra}]"'
        ) from None
