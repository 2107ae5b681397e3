import hashlib
import json
import random
import threading
from email.utils import formatdate

import pytest

from jobs.contract import remote
from jobs.contract.errors import Mistake, TransientError
from jobs.contract.shards import SECRET_ADDRESSES, Download, DownloadRequest, SourceFile
from jobs.data import download, transfer
from tests.conftest import free_port
from tests.data.support import serving

CONTENT = random.Random(0).randbytes(1_500_000)
NAME = "00.jsonl.zst"


@pytest.fixture
def fetch(tmp_path, site, monkeypatch):
    monkeypatch.setattr(transfer, "_FIRST_PAUSE_SECONDS", 0.001)
    site.files[NAME] = CONTENT

    def fetched(**known):
        source = SourceFile(**{"location": f"{site.url}/{NAME}"} | known)
        path = tmp_path / "out" / NAME
        download.download_shard(
            DownloadRequest(shards={0: [Download(source=source, path=str(path))]}, connections=4)
        )
        assert list(path.parent.iterdir()) == [path]
        return path.read_bytes()

    return fetched


def test_ranges_are_fetched_at_once(site, fetch):
    together = threading.Barrier(4, timeout=60)
    site.meddle = lambda request: not request.is_probe and together.wait() is None
    assert fetch(sha256=hashlib.sha256(CONTENT).hexdigest()) == CONTENT
    assert site.sent == len(CONTENT) + 1


def test_cut_connections_carry_on_where_they_stopped(site, fetch):
    site.meddle = lambda request: request.serve(CONTENT, cut_after=30_000)
    assert fetch() == CONTENT
    assert site.sent == len(CONTENT) + 1


def test_a_later_job_carries_on_after_an_outage(tmp_path, site, fetch):
    site.meddle = lambda request: (
        request.answer(503) if site.sent > 900_000 else request.serve(CONTENT, 100_000)
    )
    with pytest.raises(TransientError, match="503"):
        fetch()
    assert not (tmp_path / "out" / NAME).exists()
    site.meddle, site.sent = lambda request: False, 0
    assert fetch() == CONTENT
    assert site.sent < 1_000_000


@pytest.mark.parametrize("etag", ['"1"', ""])
def test_a_server_without_ranges_is_read_from_the_start(site, fetch, etag):
    site.ranges = False
    site.meddle = lambda request: request.serve(
        CONTENT, 500_000 if len(site.requests) == 2 else None, ETag=etag
    )
    assert fetch() == CONTENT
    assert len(site.requests) == 3


def test_a_file_that_always_ends_short_is_not_kept(tmp_path, site, fetch):
    site.ranges = False
    site.meddle = lambda request: request.serve(CONTENT, cut_after=500_000)
    with pytest.raises(TransientError):
        fetch()
    assert not (tmp_path / "out" / NAME).exists()


def test_retry_after_is_honoured(site, fetch):
    site.meddle = lambda request: len(site.requests) == 1 and request.answer(429, Retry_After=1)
    assert fetch() == CONTENT
    assert site.requests[1].arrived - site.requests[0].arrived >= 1
    assert 3000 < remote._seconds_until(formatdate(remote.time.time() + 3600, usegmt=True)) <= 3600


def test_the_hubs_redirect_gives_the_hash_and_its_token_goes_no_further(site, fetch, monkeypatch):
    monkeypatch.setenv("HF_ENDPOINT", site.url)
    monkeypatch.setenv("HF_TOKEN", "hf_secret")
    linked = f'"{hashlib.sha256(CONTENT).hexdigest()}"'
    with serving() as store:
        site.meddle = lambda request: request.answer(
            302, Location=f"{store.url}/blob?sig=1", X_Linked_Etag=linked
        )
        store.files["blob"] = CONTENT[:-1] + b"!"
        with pytest.raises(Mistake, match="SHA-256"):
            fetch()
        store.files["blob"] = CONTENT
        assert fetch() == CONTENT
    assert {request.headers["Authorization"] for request in site.requests} == {"Bearer hf_secret"}
    assert {request.headers["Authorization"] for request in store.requests} == {None}


@pytest.mark.parametrize(
    ("meddle", "known", "problem"),
    [
        (lambda r: r.answer(404), {}, "answered 404"),
        (lambda r: r.answer(403), {}, "answered 403"),
        (lambda r: r.answer(200, b"\n<!DOCTYPE html><p>Sign in</p>"), {}, "error or login page"),
        (lambda r: r.answer(200, b'{"error": "quota"}'), {}, "error or login page"),
        (lambda r: r.answer(200, b"Access denied"), {}, "error or login page"),
        (lambda r: r.answer(302, Location=r.path), {}, "TooManyRedirects"),
        (lambda r: not r.is_probe and r.serve(CONTENT[::-1]), {}, "changed before its download had ended"),
        (lambda r: False, {"size": 7}, "changed before its download had ended"),
        (lambda r: False, {"sha256": "0" * 64}, "SHA-256"),
    ],
    ids=["404", "403", "page", "json", "words", "loop", "changed", "size", "hash"],
)
def test_a_wrong_file_is_never_kept(tmp_path, site, fetch, meddle, known, problem):
    site.meddle = meddle
    with pytest.raises(Mistake, match=problem):
        fetch(**known)
    assert list(tmp_path.glob("out/*")) == []


def test_a_failure_never_shows_the_signature(fetch, monkeypatch):
    location = f"http://127.0.0.1:{free_port()}/{NAME}"
    monkeypatch.setenv(SECRET_ADDRESSES, json.dumps({location: f"{location}?sig=hunter2"}))
    with pytest.raises(TransientError, match="connection to") as failure:
        fetch(location=location)
    assert "hunter2" not in str(failure.value)
    assert remote.scrub("at 'https://me:pw@host/a?sig=1' x") == "at 'https://host/a' x"
