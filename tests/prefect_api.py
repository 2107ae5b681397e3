"""Requests to a Prefect server by its own client, which repeats those that find SQLite busy."""

from prefect.client.base import PrefectHttpxSyncClient


def request(method, url, **options):
    with PrefectHttpxSyncClient(timeout=60) as client:
        return client.request(method, url, **options)
