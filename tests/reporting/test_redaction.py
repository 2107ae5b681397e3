import json
from pathlib import Path
from urllib.parse import quote

import pytest

from blocks.mock.settings import MockSettings
from jobs.contract.errors import Mistake
from jobs.contract.events import TAG
from tasks.reporting.redaction import Redactor
from tasks.runs.opening import open_run
from tasks.runtime.work import Observer
from tasks.settings import RunSettings
from tests.runtime.shell_work import download, shell_work

SECRETS = [
    "first-planted-line\nsecond-planted-line",
    "planted\"quo'ted\\",
    "plänted-密码-key",
    "planted&a=b/c d",
]
FORMS = [str, repr, json.dumps, quote, lambda text: repr(text.encode()), lambda text: json.dumps(repr(text))]


@pytest.mark.parametrize("secret", SECRETS)
def test_a_secret_is_redacted_as_programs_print_it(secret):
    redact = Redactor()
    redact.add(secret)
    for form in FORMS:
        for line in f"refused: {form(secret)}.".splitlines():
            assert "nted" not in redact(line)


def test_a_short_secret_is_redacted_only_where_it_stands_alone():
    redact = Redactor()
    redact.add("1")
    assert (
        redact("TOKEN=1 at step 10, loss 1.5 or 0.1, on h100")
        == "TOKEN=[secret] at step 10, loss 1.5 or 0.1, on h100"
    )


def test_a_short_secret_costs_no_event(mock_run, monkeypatch):
    class Steps(Observer):
        seen = []

        def event(self, element, event):
            self.seen.append(event["step"])

    monkeypatch.setenv("SHORT", "1")
    run = mock_run(secrets={"TOKEN": "env:SHORT"})
    line = TAG + json.dumps({"kind": "step", "step": 1, "total": 10, "loss": 1})
    download(run, shell_work(run, f"echo '{line}'", observer=Steps()))
    assert Steps.seen == [1]


@pytest.mark.parametrize("secret", SECRETS[:3])
def test_a_secret_reaches_no_error_state_report_or_logs_command(tmp_path, monkeypatch, cli, secret):
    monkeypatch.setenv("PLANTED", secret)
    program = (
        "import json, os; secret = os.environ['TOKEN']; print(secret); print('x' * 292 + secret); "
        f"print('{TAG}' + json.dumps(dict(kind='failure', passing=False, cause='error', "
        "message=repr(secret)))); exit(1)"
    )
    settings, cluster = (
        RunSettings(secrets={"TOKEN": "env:PLANTED"}),
        MockSettings(workdir=str(tmp_path / "runs")),
    )
    with pytest.raises(Mistake, match=r"\[secret\]") as raised, open_run(settings, cluster) as run:
        download(run, shell_work(run, f'{cluster.interpreter()} -c "{program}" || exit'))
    kept = [path for path in Path(run.dir).rglob("*") if path.is_file() and path.suffix != ".log"]
    logs = cli("logs")
    assert "[secret]" in logs.stdout
    for text in (str(raised.value), logs.stdout, *(path.read_text() for path in kept)):
        assert "nted" not in text
        assert "x" + secret[:4] not in text
