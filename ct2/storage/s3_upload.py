"""Uploads a file to S3. A failure keeps the previous object, and leaves no upload open.

boto3's own `upload_fileobj` does not accept If-None-Match.
"""

import contextlib
import math
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import Any, BinaryIO

from botocore.exceptions import BotoCoreError, ClientError

_PART_BYTES = 16 << 20
_MAX_PARTS = 10_000
_THREAD_COUNT = 4


def upload_file(client: Any, bucket: str, key: str, file: BinaryIO, replace: bool) -> None:
    """Without `replace`, the request fails if the object exists."""
    target, condition = {"Bucket": bucket, "Key": key}, {} if replace else {"IfNoneMatch": "*"}
    if (size := file.seek(0, os.SEEK_END)) > _PART_BYTES:
        _upload_parts(client, target, condition, file, size)
    else:
        file.seek(0)
        client.put_object(**target, **condition, Body=file.read())


def _upload_parts(
    client: Any, target: dict[str, str], condition: dict[str, str], file: BinaryIO, size: int
) -> None:
    part_size, lock = max(_PART_BYTES, math.ceil(size / _MAX_PARTS)), threading.Lock()

    def upload_part(index: int) -> dict[str, Any]:
        with lock:
            file.seek(index * part_size)
            data = file.read(part_size)
        response = client.upload_part(**upload, PartNumber=index + 1, Body=data)
        return {"PartNumber": index + 1, "ETag": response["ETag"]}

    pool = ThreadPoolExecutor(_THREAD_COUNT)
    # In the pool, so that the upload's ID is known even if Ctrl-C arrives during the request.
    creation = pool.submit(client.create_multipart_upload, **target)
    try:
        upload = target | {"UploadId": creation.result()["UploadId"]}
        parts = list(pool.map(upload_part, range(math.ceil(size / part_size))))
        client.complete_multipart_upload(**upload, **condition, MultipartUpload={"Parts": parts})
    except BaseException:
        with contextlib.suppress(BotoCoreError, ClientError):  # the first error is the cause
            upload_id = creation.result()["UploadId"]
            pool.shutdown(cancel_futures=True)  # a part that is in flight would survive the abort
            client.abort_multipart_upload(**target, UploadId=upload_id)
        raise
    finally:
        pool.shutdown()
