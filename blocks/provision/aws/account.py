"""One AWS account and region: calls that are retried and paged, and whose errors are explained."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import boto3
from botocore import exceptions
from botocore.config import Config

from blocks.provision.fields import AwsSettings
from jobs.contract.errors import Mistake, TransientError
from jobs.contract.failures import Cause

TAG = "pretrain-flows:cluster"
Reply = dict[str, Any]
RETRIES = Config(retries={"mode": "standard", "total_max_attempts": 8}, connect_timeout=15)

_THROTTLED = ("Throttl", "RequestLimitExceeded", "TooManyRequests", "SlowDown")
_BAD_CREDENTIALS = (
    "ExpiredToken",
    "RequestExpired",
    "InvalidClientTokenId",
    "UnrecognizedClient",
    "AuthFailure",
)
_NO_CREDENTIALS = (
    exceptions.NoCredentialsError,
    exceptions.PartialCredentialsError,
    exceptions.CredentialRetrievalError,
    exceptions.ProfileNotFound,
    exceptions.SSOError,
    exceptions.TokenRetrievalError,
)


class AwsRefusal(Mistake):
    """AWS said no."""

    @property
    def code(self) -> str:
        """AWS's own code for why, which is also the error's cause."""
        return str(self.cause)


class Account:
    def __init__(self, settings: AwsSettings) -> None:
        self.settings = settings
        self._clients: dict[str, Any] = {}
        # With the kind, so that two services' clusters of one name never share, or delete, a network.
        self.mark = f"{settings.kind}/{settings.name}"

    @property
    def tags(self) -> list[dict[str, str]]:
        return [
            {"Key": key, "Value": value} for key, value in (self.settings.tags | {TAG: self.mark}).items()
        ]

    def owns(self, tags: Iterable[Reply] | None) -> bool:
        return any(tag["Key"] == TAG and tag["Value"] == self.mark for tag in tags or ())

    @property
    def tag_filter(self) -> list[Reply]:
        return [{"Name": f"tag:{TAG}", "Values": [self.mark]}]

    @cached_property
    def id(self) -> str:
        """Asking for it proves the credentials."""
        return self.call("sts", "get_caller_identity")["Account"]

    def client(self, service: str) -> Any:
        if service not in self._clients:
            self._clients[service] = self._session.client(service, config=RETRIES)
        return self._clients[service]

    def call(self, service: str, operation: str, **parameters: Any) -> Reply:
        with self._explained(service, operation):
            return getattr(self.client(service), operation)(**parameters)

    def each(self, service: str, operation: str, key: str, **parameters: Any) -> Iterator[Reply]:
        """The items under `key`, over all pages."""
        with self._explained(service, operation):
            for page in self._pages(service, operation, parameters):
                yield from page.get(key, ())

    def _pages(self, service: str, operation: str, parameters: Reply) -> Iterator[Reply]:
        client = self.client(service)
        if client.can_paginate(operation):
            yield from client.get_paginator(operation).paginate(**parameters)
            return
        # botocore has no paginator for some of FSx's calls.
        yield (page := getattr(client, operation)(**parameters))
        while token := page.get("NextToken"):
            yield (page := getattr(client, operation)(**parameters, NextToken=token))

    @cached_property
    def _session(self) -> boto3.Session:
        return boto3.Session(profile_name=self.settings.profile or None, region_name=self.settings.region)

    @contextmanager
    def _explained(self, service: str, operation: str) -> Iterator[None]:
        call = f"{service} {operation.replace('_', '-')}"
        try:
            yield
        except _NO_CREDENTIALS as error:
            raise self._credentials_mistake(str(error)) from error
        except (exceptions.ConnectionError, exceptions.HTTPClientError) as error:
            raise TransientError(f"Can't reach AWS for {call}: {error}", Cause.NETWORK) from error
        except exceptions.BotoCoreError as error:
            raise Mistake(f"Can't ask AWS for {call}: {error}") from error
        except exceptions.ClientError as error:
            code, message = (error.response["Error"].get(key, "") for key in ("Code", "Message"))
            status = error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
            if code.startswith(_BAD_CREDENTIALS):
                raise self._credentials_mistake(f"{code}: {message}") from error
            if code.startswith(_THROTTLED) or status >= 500:
                raise TransientError(
                    f"AWS is too busy for {call}: {code}: {message}", Cause.THROTTLED
                ) from error
            raise AwsRefusal(f"AWS refused {call}: {code}: {message}{_advice(code)}", Cause(code)) from error

    def _credentials_mistake(self, reason: str) -> Mistake:
        profile = f" --profile {self.settings.profile}" if self.settings.profile else ""
        return Mistake(
            f"Your AWS credentials are missing or have expired ({reason}). "
            f"Renew them, as with `aws sso login{profile}`, and run the same command again.",
            Cause.CREDENTIALS,
        )


def _advice(code: str) -> str:
    return (
        "\nAsk for more in the Service Quotas console, or for fewer nodes." if "LimitExceeded" in code else ""
    )
