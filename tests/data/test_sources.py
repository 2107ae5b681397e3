import pytest
from pydantic import ValidationError

from blocks.local_files import LocalFiles
from jobs.contract.data import DataSettings, parse_shards
from jobs.contract.shards import SourceFile
from tasks.data import remote
from tasks.data.identity import data_identity
from tasks.data.paths import find_files
from tasks.data.sources import Listing, addresses, divide
from tests.conftest import free_port
from tests.data.support import jsonl, save


def test_shard_ranges():
    assert parse_shards("4-5, 0,3 - 4") == [0, 3, 4, 5]
    assert [DataSettings(shards=value).shards for value in (0, [1, "3-4"])] == ["0", "1,3-4"]
    for bad in ("5-3", "a", "-1", "0,", "0-99999999999"):
        with pytest.raises(ValidationError, match="not a range of shards"):
            DataSettings(shards=bad)
    pile = addresses(DataSettings(source="pile"))
    assert len(pile) == 30
    assert pile[29].endswith("/monology/pile-uncopyrighted/resolve/main/train/29.jsonl.zst")
    assert addresses(DataSettings(source="s3://b/{08..10}.zst")) == [
        "s3://b/08.zst",
        "s3://b/09.zst",
        "s3://b/10.zst",
    ]


@pytest.mark.parametrize(
    ("pattern", "names"),
    [
        ("", ["a.jsonl", "sub/b.jsonl", "sub/deep/c.txt", "t.bin", "t.idx"]),
        ("*.jsonl", ["a.jsonl"]),
        ("**/*.jsonl", ["a.jsonl", "sub/b.jsonl"]),
        ("s?b/*/[a-c].txt", ["sub/deep/c.txt"]),
        ("*.bin", ["t.bin", "t.idx"]),
        ("t", ["t.bin", "t.idx"]),
    ],
)
def test_folders_and_globs(tmp_path, pattern, names):
    for name in (
        "a.jsonl",
        ".a.jsonl",
        "README.md",
        "sub/b.jsonl",
        "sub/deep/c.txt",
        "t.bin",
        "t.idx",
        "runs/x",
    ):
        save(tmp_path / name, b"")
    (found,) = find_files(LocalFiles(), [str(tmp_path / pattern)], str(tmp_path / "runs")).values()
    assert [file.location for file in found] == [str(tmp_path / name) for name in names]


def test_many_small_files_share_shards_in_order():
    sizes = [100_000_000] * 5 + [11_000_000_000] + [10] * 1000
    files = [SourceFile(location=f"/{number}.txt", size=size) for number, size in enumerate(sizes)]
    shards = divide(Listing(files=files))
    assert [len(shard.files) for shard in shards] == [2, 2, 1, 1, 1000]
    assert [file for shard in shards for file in shard.files] == files
    assert len(divide(Listing(files=files[-30:]))) == 30


def test_a_server_that_the_flow_cannot_reach_is_left_to_the_job(site):
    site.files["a"] = b"12345"
    site.meddle = lambda request: len(site.requests) == 1 and request.answer(429)
    unreached = f"http://127.0.0.1:{free_port()}/a"
    seen, blind = remote.probe_web([f"{site.url}/a", unreached], {})
    assert (seen.size, bool(seen.version)) == (5, True)
    assert blind == SourceFile(location=unreached)
    assert remote.unseen("https://h/a?id=1&X-Amz-Date=1") == remote.unseen(
        "https://me:pw@h/a?id=1&X-Amz-Date=2"
    )
    assert remote.unseen("https://h/a?id=1") != remote.unseen("https://h/a?id=2")


def test_the_identity_names_only_what_changes_the_tokens(tmp_path, tokenizer_dir, mock_run):
    path = save(tmp_path / "a.jsonl", jsonl())

    def identity(stages=("extract", "tokenize"), **data):
        data = {"source": str(path), "tokenizer": str(tokenizer_dir)} | data
        return data_identity(mock_run(stages=list(stages), data=data))

    def changed(**data):
        return {name for name, _ in identity(**data).items() ^ first.items()}

    first = identity()
    assert changed(stages=["tokenize"], connections=2, remove_archives=True, max_bad_records=3) == set()
    assert changed(tokenizer=str(tokenizer_dir / "tokenizer.json")) == set()
    assert changed(tokenizer="train") == {"data.tokenizer"}
    assert changed(text_field="body", exclude_subsets="a") == {"data.text_field", "data.exclude_subsets"}
    save(path, jsonl(["other"]))
    assert changed() == {"data.source"}
