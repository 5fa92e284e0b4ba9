"""Creates the two S3 clients from one set of URI options and environment variables.

boto3 sends ct2's requests: pyarrow can neither abort an upload nor make it conditional, and sends
a HEAD request before each read. pyarrow resolves the bucket's region, and serves Ray Train.
"""

import os
from functools import cache
from typing import TYPE_CHECKING, Any
from urllib.parse import parse_qsl, quote, unquote, urlencode

from ct2.errors import UsageError, redact_credentials

if TYPE_CHECKING:
    import pyarrow.fs


@cache
def get_filesystem(bucket: str, login: str, options: str) -> pyarrow.fs.S3FileSystem:
    from pyarrow.fs import FileSystem

    user_info = quote(unquote(login), safe=":") + "@" if login else ""
    query = urlencode(_resolve_options(options), quote_via=quote)
    try:
        return FileSystem.from_uri(f"s3://{user_info}{bucket}?{query}")[0]
    except ValueError as error:
        raise UsageError(redact_credentials(f"s3://{bucket}: {error}")) from None


@cache
def get_client(bucket: str, login: str, options: str) -> Any:
    import boto3
    from botocore import UNSIGNED
    from botocore.config import Config

    values, (access_key, _, secret_key) = _resolve_options(options), unquote(login).partition(":")
    endpoint = values.get("endpoint_override")
    if endpoint and "://" not in endpoint:
        endpoint = f"{values.get('scheme', 'https')}://{endpoint}"
    is_unverified = values.get("tls_verify_certificates", "").lower() in ("0", "false")
    certificates = values.get("tls_ca_file_path") or values.get("tls_ca_dir_path")
    session = boto3.Session(access_key or None, secret_key or None)
    config = Config(
        signature_version=None if session.get_credentials() else UNSIGNED,  # for public buckets
        ignore_configured_endpoint_urls=True,  # pyarrow does not read them from ~/.aws/config
        s3={"addressing_style": "path" if endpoint else "auto"},
        request_checksum_calculation="when_required",  # many stores reject checksum trailers
        response_checksum_validation="when_required",
        retries={"mode": "standard"},
        max_pool_connections=64,
    )
    return session.client(
        "s3",
        region_name=get_filesystem(bucket, login, options).region,
        endpoint_url=endpoint,
        use_ssl=values.get("scheme") != "http",
        verify=False if is_unverified else certificates,
        config=config,
    )


def _resolve_options(options: str) -> dict[str, str]:
    """Returns the URI's options, with the endpoint and its region defaulting to the environment."""
    values = dict(parse_qsl(options, keep_blank_values=True))
    if endpoint := os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL"):
        values.setdefault("endpoint_override", endpoint)
    if "endpoint_override" in values:  # without a region, pyarrow queries AWS for it
        region = os.environ.get("AWS_REGION") or os.environ.get("AWS_DEFAULT_REGION")
        values.setdefault("region", region or "us-east-1")
    return values
