"""A path in an S3 bucket."""

import errno
import io
import os
import tempfile
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO
from urllib.parse import quote

from ct2.storage.files import PARTIAL_SUFFIX, FileInfo, RangeFile
from ct2.storage.s3_clients import get_client, get_filesystem

if TYPE_CHECKING:
    import pyarrow.fs

    from ct2.storage import Location

THREAD_COUNT = 16  # concurrent requests, which hide their latency


@dataclass(frozen=True, slots=True, repr=False)
class S3Path:
    path: str  # bucket/key
    login: str = ""
    options: str = ""

    def __str__(self) -> str:
        return f"s3://{self.path}"

    __repr__ = __str__

    def __truediv__(self, name: str) -> S3Path:
        return S3Path(f"{self.path}/{name}", self.login, self.options)

    def to_uri(self) -> str:
        """Returns the percent-encoded URI. It includes the credentials, so never print it."""
        login = quote(self.login, safe=":") + "@" if self.login else ""
        return f"s3://{login}{quote(self.path)}" + (f"?{self.options}" if self.options else "")

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2]

    @property
    def parent(self) -> S3Path:
        return S3Path(self.path.rpartition("/")[0] or self.path, self.login, self.options)

    @property
    def filesystem(self) -> pyarrow.fs.FileSystem:
        return get_filesystem(self.path.partition("/")[0], self.login, self.options)

    def resolve(self) -> S3Path:
        return self

    def is_directory(self) -> bool:
        try:
            is_empty = not self._list_page(MaxKeys=1).get("Contents")
        except FileNotFoundError:  # no such bucket
            return False
        return not is_empty or "/" not in self.path

    def get_info(self) -> FileInfo | None:
        if "/" not in self.path:
            return None
        try:
            head = self._send(
                lambda client, bucket, key: client.head_object(Bucket=bucket, Key=key)
            )
        except FileNotFoundError:
            return None
        return _build_s3_info(self.name, head["ContentLength"], head["LastModified"])

    def list_files(self, without: tuple[Location, ...] = ()) -> Iterator[FileInfo]:
        """Yields every object below this path. It holds one page of the listing at a time."""
        bucket, prefix = self.path.partition("/")[0], f"{self.path}/"
        excluded = tuple(f"{other.path}/" for other in without if other.path.startswith(prefix))
        for item in self._iter_objects():
            path = f"{bucket}/{item['Key']}"
            if not path.endswith("/") and not path.startswith(excluded):
                yield _build_s3_info(path.removeprefix(prefix), item["Size"], item["LastModified"])

    def open(self) -> BinaryIO:
        if not (info := self.get_info()):
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(self))
        return io.BufferedReader(_ObjectFile(self, info.size), 4 << 20)

    def read(self, offset: int = 0, size: int = -1) -> bytes:
        """Sends one GET request. Like a file, it returns fewer bytes at the object's end."""
        last_index = "" if size < 0 else offset + max(size, 1) - 1
        options = {"Range": f"bytes={offset}-{last_index}"} if offset or size >= 0 else {}

        def get_object(client: Any, bucket: str, key: str) -> bytes:
            try:
                return client.get_object(Bucket=bucket, Key=key, **options)["Body"].read()
            except client.exceptions.ClientError as error:
                if error.response["Error"].get("Code") != "InvalidRange":
                    raise
                return b""

        return self._send(get_object)[: size if size >= 0 else None]

    def create_temporary_path(self, key: str | None = None) -> Path:
        """Returns a new local file to write and `commit`. Its name is random, whatever `key` is."""
        descriptor, path = tempfile.mkstemp(suffix=PARTIAL_SUFFIX)
        os.close(descriptor)
        return Path(path)

    def commit(self, temporary_path: Path, replace: bool = True) -> None:
        """Uploads and removes `temporary_path`. After an error, it still exists.

        Without `replace`, raises FileExistsError if the object exists.
        """
        with temporary_path.open("rb") as file:
            try:
                self._upload(file, replace)
            except OSError as error:
                if replace or error.errno != errno.ENOSYS:  # the store has no conditional writes
                    raise
                if self.get_info():
                    raise FileExistsError(errno.EEXIST, "File exists", str(self)) from None
                self._upload(file, replace=True)
        temporary_path.unlink()

    def write(self, data: bytes) -> None:
        self._upload(io.BytesIO(data), replace=True)

    def delete(self) -> None:
        """Removes the object, or else every object below this path."""

        def delete_key(key: str) -> None:
            self._send(lambda client, bucket, _: client.delete_object(Bucket=bucket, Key=key))

        if self.get_info():
            return delete_key(self.path.partition("/")[2])
        with ThreadPoolExecutor(THREAD_COUNT) as pool:  # many stores reject DeleteObjects' checksum
            keys = (item["Key"] for item in self._iter_objects())
            deque(pool.map(delete_key, keys, buffersize=2 * THREAD_COUNT), maxlen=0)

    def _upload(self, file: BinaryIO, replace: bool) -> None:
        from ct2.storage.s3_upload import upload_file

        self._send(partial(upload_file, file=file, replace=replace))

    def _iter_objects(self) -> Iterator[dict[str, Any]]:
        try:
            page = self._list_page()
        except FileNotFoundError:  # no such bucket
            return
        yield from page.get("Contents", ())
        while page.get("IsTruncated"):
            page = self._list_page(ContinuationToken=page["NextContinuationToken"])
            yield from page.get("Contents", ())

    def _list_page(self, **options: Any) -> dict[str, Any]:
        def list_objects(client: Any, bucket: str, key: str) -> dict[str, Any]:
            return client.list_objects_v2(Bucket=bucket, Prefix=key and f"{key}/", **options)

        return self._send(list_objects)

    def _send[Value](self, request: Callable[[Any, str, str], Value]) -> Value:
        """Calls `request(client, bucket, key)`, with retries. Every S3 error becomes an OSError."""
        from ct2.storage.s3_errors import send_request

        bucket, _, key = self.path.partition("/")
        return send_request(
            str(self), lambda: request(get_client(bucket, self.login, self.options), bucket, key)
        )


class _ObjectFile(RangeFile):
    """Sends no request at the object's end, and only one for `readall`."""

    def __init__(self, path: S3Path, size: int) -> None:
        super().__init__(
            lambda offset, count: path.read(offset, count) if offset < size else b"", size
        )

    def readall(self) -> bytes:
        data = self._reader(self._position, self._size)
        self._position += len(data)
        return data


def _build_s3_info(path: str, size: int, modified: datetime) -> FileInfo:
    return FileInfo(path, size, f"{size:x}-{int(modified.timestamp()):x}")
