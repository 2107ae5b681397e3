"""A path in a record follows its run when that is moved, and nothing else in a record is ever rewritten."""

import json

import pytest

from jobs.contract.curation import Example, Scanned
from jobs.contract.failures import Cause, Failure
from jobs.contract.model import Evaluation
from jobs.contract.paths import StoredPath
from jobs.contract.records import Record
from tasks.runtime.work import Outcome, Success

PLACE = "convert/0123456789ab/records/0.json"


class Paths(Record):
    named: list[StoredPath]


def moved(record, workdir="/fsx/runs"):
    content = record.encode(f"{workdir}/gpt/{PLACE}", workdir)
    return type(record).decode(content, f"/new/other/{PLACE}", "/new")


@pytest.mark.parametrize("workdir", ["/fsx/runs", '/a "b"/é \\1/runs'])
def test_a_record_of_either_format_is_read_where_it_lies_and_a_users_paths_stay(workdir):
    def record(top, run):
        own = [f"{top}/{run}/convert/0123456789ab/model", f"{top}/data/tokenizers/0123456789ab/files"]
        return Paths(named=[*own, "/home/me/x"])

    path, original = f"{workdir}/gpt/{PLACE}", record(workdir, "gpt")
    absolute, relative = original.encode(), original.encode(path, workdir)
    assert json.loads(relative) == {
        "format": 2,
        "named": [
            "@run/convert/0123456789ab/model",
            "@workdir/data/tokenizers/0123456789ab/files",
            "/home/me/x",
        ],
    }
    for content in (absolute, relative):
        assert Paths.decode(content, path, workdir) == original
        assert Paths.decode(content, f"/new/other/{PLACE}", "/new") == record("/new", "other")


@pytest.mark.parametrize("text", ["@workdir/notes", "@run/away", "/fsx/runs/gpt/a", 'say "@workdir/x"'])
def test_a_document_or_a_sample_that_looks_like_a_path_stays_as_it_is(text):
    example = Example(reason="filter", document=0, text=text)
    scanned = moved(Scanned(examples=[example], file_sizes={"/fsx/runs/data/signatures/a": 1}))
    assert (scanned.examples, scanned.file_sizes) == ([example], {"/new/data/signatures/a": 1})
    assert moved(Evaluation(sample=text, report="/fsx/runs/gpt/report.json")).sample == text


@pytest.mark.parametrize("name", ["@run/a", "@@workdir/a", "@workdir", "@other/a"])
def test_a_file_whose_name_starts_like_a_stored_path_keeps_it(name):
    assert moved(Paths(named=[name])).named == [name]


def test_the_log_of_an_ending_follows_a_move_and_its_message_does_not():
    log = "/fsx/runs/gpt/train/ledger/0001-a/0.log"
    failure = Failure(kind="fault", cause=Cause.HANG, message=log, log=log)
    outcome = moved(Outcome(endings={0: failure, 1: Success(log=log)}, ended=1, restarts=[failure]))
    endings = [*outcome.endings.values(), *outcome.restarts]
    assert [type(each) for each in endings] == [Failure, Success, Failure]
    assert {each.log for each in endings} == {"/new/other/train/ledger/0001-a/0.log"}
    assert outcome.failure.message == log
