"""Writing to S3 and stores like it: the client, and what its errors mean."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from jobs.contract.errors import Mistake, PretrainError, TransientError
from jobs.contract.failures import Cause

_TRANSIENT_CODES = {"RequestTimeout", "SlowDown", "BadDigest", "NoSuchUpload", "InvalidPart"}
_CREDENTIALS = "Put AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY under `secrets`, or give the nodes a role."


def store_client(endpoint: str, environment: Mapping[str, str] = os.environ) -> Any:
    import boto3
    from botocore.config import Config

    # Stores other than Amazon's often refuse boto3's own checksums. Content-MD5 works everywhere.
    config = Config(
        request_checksum_calculation="when_required",
        response_checksum_validation="when_required",
        retries={"mode": "standard"},
        max_pool_connections=64,
    )
    return boto3.Session().client(
        "s3",
        endpoint_url=endpoint
        or environment.get("AWS_ENDPOINT_URL_S3")
        or environment.get("AWS_ENDPOINT_URL"),
        region_name=environment.get("AWS_REGION") or environment.get("AWS_DEFAULT_REGION"),
        aws_access_key_id=environment.get("AWS_ACCESS_KEY_ID"),
        aws_secret_access_key=environment.get("AWS_SECRET_ACCESS_KEY"),
        aws_session_token=environment.get("AWS_SESSION_TOKEN"),
        config=config,
    )


def error_code(error: Any) -> str:
    return str(error.response.get("Error", {}).get("Code", ""))


@contextmanager
def explained_s3(address: str, setting: str) -> Iterator[None]:
    from botocore import exceptions

    try:
        yield
    except (exceptions.BotoCoreError, exceptions.ClientError) as error:
        raise _explain(error, f"Can't use {address}: {error}", setting) from error


def _explain(error: Exception, message: str, setting: str) -> PretrainError:
    from botocore import exceptions

    if isinstance(error, exceptions.NoCredentialsError | exceptions.PartialCredentialsError):
        return Mistake(f"{message}\n{_CREDENTIALS}")
    if isinstance(error, exceptions.ClientError):
        status = error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 500)
        if status >= 500 or status == 429 or error_code(error) in _TRANSIENT_CODES:
            return TransientError(message, Cause.NETWORK)
        if error_code(error) in ("ExpiredToken", "InvalidToken", "TokenRefreshRequired"):
            return Mistake(
                f"{message}\nThose credentials have expired. Give new ones, or give the nodes a role."
            )
        if status in (401, 403):
            return Mistake(f"{message}\nIt must be allowed to write and read there. {_CREDENTIALS}")
        return Mistake(f"{message}\nCheck {setting}, and that the bucket exists.")
    if isinstance(
        error, exceptions.ConnectionError | exceptions.HTTPClientError | exceptions.IncompleteReadError
    ):
        return TransientError(message, Cause.NETWORK)
    return Mistake(message)
