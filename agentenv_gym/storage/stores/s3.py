"""A store in S3. Credentials, region and endpoint are found by boto3, in its usual places."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, BinaryIO

import boto3
from boto3.exceptions import Boto3Error
from botocore import exceptions
from botocore.config import Config
from botocore.parsers import ResponseParserError

from agentenv_gym.errors import HostError
from agentenv_gym.storage.stores import outages
from agentenv_gym.storage.stores.interface import RANGE_TIMEOUT_SECONDS, Object
from agentenv_gym.storage.stores.outages import Unavailable

# From this size on, boto3 uploads a file in parts, several at a time.
_MULTIPART_BYTES = 8 << 20
_BROKEN_CONNECTIONS = (
    exceptions.ConnectionError,
    exceptions.HTTPClientError,
    exceptions.IncompleteReadError,
    exceptions.CredentialRetrievalError,
    ResponseParserError,
)
# These may pass, although their status is 400, 404 or 409.
_TRANSIENT_CODES = {"IncompleteBody", "NoSuchUpload", "OperationAborted", "RequestTimeout"}
# The permission that each request needs. All the others are parts of an upload.
_ACTIONS = {
    "GetObject": "s3:GetObject",
    "HeadObject": "s3:GetObject",
    "ListObjectsV2": "s3:ListBucket",
    "DeleteObject": "s3:DeleteObject",
}


class S3Store:
    """A `Store` at `s3://bucket/prefix`. botocore tries each request `AWS_MAX_ATTEMPTS` times."""

    def __init__(self, location: str) -> None:
        self._location = location
        self._bucket, _, prefix = location.removeprefix("s3://").partition("/")
        self._prefix = f"{prefix}/" if prefix else ""
        with self._errors():
            session = boto3.Session()
            self._client = session.client("s3", config=_config(read_timeout=20))
            self._reader = session.client("s3", config=_config(RANGE_TIMEOUT_SECONDS))

    def put(self, key: str, contents: BinaryIO) -> None:
        is_small = contents.seek(0, os.SEEK_END) < _MULTIPART_BYTES
        contents.seek(0)
        with self._errors():
            if is_small:
                # `upload_fileobj` would close a small file, which then could not be sent again.
                self._client.put_object(**self._address(key), Body=contents.read())
            else:
                self._client.upload_fileobj(contents, **self._address(key))

    def get(self, key: str, offset: int = 0, count: int | None = None) -> bytes | None:
        span = f"bytes={offset}-{'' if count is None else offset + count - 1}"
        options = {"Range": span} if offset or count else {}
        with self._errors():
            reply = self._request(self._reader.get_object, key, **options)
            return bytes(reply["Body"].read()) if reply else None

    def stat(self, key: str) -> Object | None:
        with self._errors():
            reply = self._request(self._reader.head_object, key)
        return reply and Object(key, reply["ContentLength"], reply["LastModified"].timestamp())

    def list(self, prefix: str) -> Iterator[Object]:
        with self._errors():
            pages = self._client.get_paginator("list_objects_v2")
            for page in pages.paginate(Bucket=self._bucket, Prefix=self._prefix + prefix):
                for item in page.get("Contents", []):
                    key = item["Key"].removeprefix(self._prefix)
                    yield Object(key, item["Size"], item["LastModified"].timestamp())

    def delete(self, key: str) -> None:
        with self._errors():
            self._request(self._client.delete_object, key)

    def _address(self, key: str) -> dict[str, str]:
        return {"Bucket": self._bucket, "Key": self._prefix + key}

    def _request(self, call: Callable[..., Any], key: str, **options: str) -> Any:
        """Return the reply, or None if there is no such object."""
        try:
            return call(**self._address(key), **options)
        except exceptions.ClientError as error:
            if error.response["Error"].get("Code") in ("404", "NoSuchKey"):
                return None
            raise

    @contextmanager
    def _errors(self) -> Iterator[None]:
        failure = f"cannot use the store {self._location}"
        try:
            yield
        except exceptions.ClientError as error:
            raise self._refusal(error, f"{failure}: {error}") from error
        except _BROKEN_CONNECTIONS as error:
            raise outages.of_connection(f"{failure}: {error}") from error
        except (Boto3Error, exceptions.BotoCoreError, ValueError) as error:
            raise HostError(f"{failure}: {error}") from error

    def _refusal(self, error: exceptions.ClientError, message: str) -> HostError:
        reply = error.response["ResponseMetadata"]
        status, code = reply["HTTPStatusCode"], error.response["Error"].get("Code")
        if outages.is_transient(status) or code in _TRANSIENT_CODES:
            return Unavailable(message, outages.retry_after(reply.get("HTTPHeaders", {})))
        if status == 403:
            action = _ACTIONS.get(error.operation_name, "s3:PutObject")
            # Without the right to list, S3 answers 403 for an object that does not exist.
            also = " and s3:ListBucket" if action == "s3:GetObject" else ""
            message = (
                f"{message.removesuffix('.')}. Check the credentials, and that they allow "
                f"{action}{also} on the bucket {self._bucket}."
            )
        return HostError(message)


def _config(read_timeout: float) -> Config:
    """Return our defaults for a client. An option that is set here would beat the user's own."""
    variable = os.environ.get
    return Config(
        retries={"mode": variable("AWS_RETRY_MODE", "standard")},
        connect_timeout=5,
        read_timeout=read_timeout,
        max_pool_connections=64,
        # Many S3-compatible stores refuse boto3's checksum headers, and layers have their own.
        request_checksum_calculation=variable("AWS_REQUEST_CHECKSUM_CALCULATION", "when_required"),
        response_checksum_validation="when_required",
    )
