"""A store in S3. Credentials, region and endpoint are found by boto3, in its usual places."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, BinaryIO

import boto3
import botocore.config
from boto3.exceptions import Boto3Error
from botocore import exceptions

from agentenv_gym.errors import HostError
from agentenv_gym.storage.store import Object

_ATTEMPTS = 5
_CONFIG = botocore.config.Config(
    retries={"mode": "standard", "total_max_attempts": _ATTEMPTS},
    connect_timeout=5,
    read_timeout=20,
    max_pool_connections=64,
)
_BROKEN_BODY = (
    exceptions.IncompleteReadError,
    exceptions.ReadTimeoutError,
    exceptions.ResponseStreamingError,
)


class S3Store:
    def __init__(self, location: str) -> None:
        self._location = location
        self._bucket, _, prefix = location.removeprefix("s3://").partition("/")
        self._prefix = f"{prefix}/" if prefix else ""
        with self._errors():
            self._client = boto3.Session().client("s3", config=_CONFIG)

    def put(self, key: str, contents: BinaryIO) -> None:
        with self._errors():
            # Past 8 MiB this uploads in parts, several at a time.
            self._client.upload_fileobj(contents, self._bucket, self._prefix + key)

    def get(self, key: str, offset: int = 0, count: int | None = None) -> bytes | None:
        span = f"bytes={offset}-{'' if count is None else offset + count - 1}"
        options = {"Range": span} if offset or count else {}
        attempts_left = _ATTEMPTS
        with self._errors():
            while reply := self._request("get_object", key, **options):
                try:
                    return bytes(reply["Body"].read())
                except _BROKEN_BODY:
                    # boto3 retries a request, but not a reply that breaks off.
                    attempts_left -= 1
                    if not attempts_left:
                        raise
        return None

    def stat(self, key: str) -> Object | None:
        with self._errors():
            reply = self._request("head_object", key)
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
            self._request("delete_object", key)

    def _request(self, method: str, key: str, **options: str) -> Any:
        """Return the reply, or None if there is no such object."""
        try:
            call = getattr(self._client, method)
            return call(Bucket=self._bucket, Key=self._prefix + key, **options)
        except exceptions.ClientError as error:
            if error.response["Error"]["Code"] in ("404", "NoSuchKey"):
                return None
            raise

    @contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except (Boto3Error, exceptions.BotoCoreError, exceptions.ClientError, ValueError) as error:
            raise HostError(f"cannot use the store {self._location}: {error}") from error
