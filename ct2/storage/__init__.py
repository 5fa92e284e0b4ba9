"""One path interface for local files and S3 objects. Writes are atomic."""

import hashlib
import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.parse import unquote

from ct2.errors import UsageError
from ct2.storage.files import PARTIAL_SUFFIX as PARTIAL_SUFFIX
from ct2.storage.files import FileInfo as FileInfo
from ct2.storage.local import LocalPath
from ct2.storage.s3 import THREAD_COUNT, S3Path

Location = LocalPath | S3Path


def parse_location(text: str | os.PathLike[str]) -> Location:
    text = os.fspath(text)
    scheme, separator, remainder = text.partition("://")
    if not separator or scheme == "file":
        return LocalPath(os.path.abspath(os.path.expanduser(remainder or text)))
    if scheme != "s3":
        raise UsageError(f"{text}: unsupported scheme {scheme!r}; use a local path or s3://")
    remainder, _, options = remainder.partition("?")
    login = ""
    if ":" in remainder.partition("/")[0]:  # a bucket name cannot contain a colon
        login, _, remainder = remainder.partition("@")
    if not remainder.partition("/")[0].strip():
        raise UsageError(f"{text}: the bucket name is empty; is an environment variable unset?")
    return S3Path(remainder.strip("/"), login, options)


def location_from_uri(uri: str) -> Location:
    """Inverts `to_uri` exactly. Unlike `parse_location`, it percent-decodes S3 keys."""
    if uri.startswith("file://"):
        return LocalPath(uri.removeprefix("file://"))
    address, _, options = uri.removeprefix("s3://").partition("?")
    login, _, path = address.rpartition("@")
    return S3Path(unquote(path), unquote(login), options)


def map_concurrently[Item, Value](
    location: Location, function: Callable[[Item], Value], items: Iterable[Item]
) -> Iterator[Value]:
    """Maps `function` over `items` in order; on S3, in threads to hide request latency."""
    if isinstance(location, LocalPath):
        yield from map(function, items)
    else:
        with ThreadPoolExecutor(THREAD_COUNT) as pool:
            yield from pool.map(function, items, buffersize=2 * THREAD_COUNT)


def get_cache_directory() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "ct2"


def hash_file(location: Location) -> str:
    with location.open() as file:
        return hashlib.file_digest(file, "sha256").hexdigest()  # type: ignore[call-overload]
