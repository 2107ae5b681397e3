"""The real `datasets` and `huggingface_hub`, against a stand-in that has the few routes they use."""

import hashlib
import json
from urllib.parse import unquote

import httpx
import pytest

from jobs.contract.errors import Mistake
from jobs.contract.remote import Busy, describe
from tests.data.stage_support import DIRECT, Prepared
from tests.data.support import TEXTS, assert_holds, jsonl, right_ids, small_tokenizer

COMMIT = "c0ffee" + "0" * 34
CARD = b"""---
configs:
- config_name: first
  default: true
  data_files: [{split: train, path: "other/*"}]
- config_name: second
  data_files: [{split: train, path: "other/*"}, {split: extra, path: "wanted/*"}]
---
"""
FILES = {
    "README.md": CARD,
    "other/0.jsonl": jsonl(["not this"]),
    **{f"wanted/{number}.jsonl": jsonl([f"file {number}", *TEXTS]) for number in range(3)},
}


def entry(path):
    if path not in FILES:
        return {"type": "directory", "path": path, "oid": "0" * 40}
    return {
        "type": "file",
        "path": path,
        "size": len(FILES[path]),
        "oid": hashlib.sha1(FILES[path]).hexdigest(),
    }


def hub(request):
    def send(content):
        return request.answer(200, json.dumps(content).encode(), Content_Type="application/json")

    if request.headers["Authorization"] != "Bearer hf_letmein":
        return request.answer(401)
    route, _, rest = unquote(request.name).partition("team/texts")
    action, revision, path = [*rest.lstrip("/").split("/", 2), "", ""][:3]
    paths = [*FILES, "other", "wanted"]
    if revision not in ("v1", COMMIT):
        return request.answer(404, X_Error_Code="RevisionNotFound")
    if action == "revision":
        return send({"id": "team/texts", "sha": COMMIT, "siblings": [{"rfilename": name} for name in FILES]})
    if action == "paths-info":
        return send([entry(each) for each in paths if f"paths={each}&" in unquote(request.body.decode())])
    if action == "tree" and path in ("", "other", "wanted"):
        deep = "recursive=true" in request.path.lower()
        return send([entry(p) for p in paths if p.rpartition("/")[0] == path or (deep and not path)])
    if route == "datasets/" and path in FILES:
        return request.serve(FILES[path], X_Repo_Commit=COMMIT)
    return request.answer(404, X_Error_Code="EntryNotFound", X_Repo_Commit=COMMIT)


@pytest.mark.slow
def test_a_data_set_is_streamed_and_divided_among_jobs(tmp_path, site, tokenizer_dir, monkeypatch):
    site.meddle = hub
    monkeypatch.setenv("MY_TOKEN", "hf_letmein")
    settings = {
        "env": {"HF_ENDPOINT": site.url, "HF_HOME": str(tmp_path / "hf")},
        "source": "hf://datasets/team/texts",
        "hub": {"config": "second", "split": "extra", "revision": "v1", "jobs": 2},
        "tokenizer": str(tokenizer_dir),
    }
    with pytest.raises(Mistake, match=r"answered 401.*HF_TOKEN"):
        Prepared(tmp_path, DIRECT, **settings)
    prepared = Prepared(tmp_path, DIRECT, secrets={"HF_TOKEN": "env:MY_TOKEN"}, **settings)
    texts = [text for number in range(3) for text in (f"file {number}", *TEXTS)]
    assert_holds(prepared.corpus.prefixes, right_ids(small_tokenizer(), texts))
    assert [row["documents"] for row in prepared.tables["tokens-by-shard"]] == [10, 5]
    assert prepared.tables["tokens-by-subset"][0]["pile_set_name"] == "Pile-CC"


@pytest.mark.slow
def test_a_part_goes_on_from_the_file_at_which_it_broke_off(tmp_path, site, tokenizer_dir):
    fetched, refused = [], {"wanted/2.jsonl"}

    def failing(request):
        name = request.name.rpartition(f"{COMMIT}/")[2]
        fetched.extend([name] if name in FILES and request.command == "GET" else [])
        return request.answer(403) if name in refused and request.command == "GET" else hub(request)

    site.meddle = failing
    settings = {
        "env": {"HF_ENDPOINT": site.url, "HF_HOME": str(tmp_path / "hf"), "HF_TOKEN": "hf_letmein"},
        "source": "hf://datasets/team/texts",
        "hub": {"config": "second", "split": "extra", "revision": "v1", "jobs": 1},
        "tokenizer": str(tokenizer_dir),
    }
    with pytest.raises(Mistake, match="403"):
        Prepared(tmp_path, DIRECT, **settings)
    refused.clear()
    fetched.clear()
    texts = [text for number in range(3) for text in (f"file {number}", *TEXTS)]
    assert_holds(Prepared(tmp_path, DIRECT, **settings).corpus.prefixes, right_ids(small_tokenizer(), texts))
    assert "wanted/1.jsonl" not in fetched


def test_the_hubs_rate_limit_says_how_long_to_wait():
    response = httpx.Response(429, headers={"RateLimit": '"resolvers";r=0;t=240'})
    with pytest.raises(Busy) as busy:
        describe(response, "a file")
    assert busy.value.wait == 240
