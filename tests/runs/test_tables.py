"""The tables of `runs --watch` and `compare`."""

import io
import os
import pty
import select
import signal
import subprocess
import sys

import pytest
from rich.console import Console

from flows.cli.run_table import Look, screen, sparkline, watched_row
from tasks.runs.comparing import Compared, render_comparison
from tasks.runs.comparison_table import best_run, best_values, table_of
from tasks.runs.listing import Listed
from tests.conftest import wait_for


@pytest.mark.slow
def test_the_live_table_follows_a_run_until_ctrl_c(study, undisturbed):
    study.copy(undisturbed[0])
    output, terminal = pty.openpty()
    argv = [sys.executable, "-m", "flows.cli", "runs", "--watch", "--cluster", "cluster.yaml"]
    env, shown = os.environ | {"COLUMNS": "140", "TERM": "xterm"}, bytearray()

    def has(*words):
        while select.select([output], [], [], 0)[0]:
            shown.extend(os.read(output, 1 << 16))
        return all(word.encode() in shown for word in words)

    # A test that runs in the background would hand down an ignored SIGINT.
    command = ["env", "--default-signal=INT", *argv]
    with subprocess.Popen(command, cwd=study.folder, env=env, stdout=terminal, stderr=terminal) as watching:
        try:
            wait_for(lambda: has("gpt", "60 (100%)", "goodput", "█", "▁"), what="the finished run")
            long = ("name=live", "train.max_steps=1000000", "stages=download,extract,tokenize,train")
            with study.running(*long):
                try:
                    wait_for(lambda: has("live", "(0%)", "tokens/s", "left"), 300, "the live run")
                finally:
                    subprocess.run([*argv[:3], "cancel", "live", *argv[5:]], cwd=study.folder, check=True)
        finally:
            watching.send_signal(signal.SIGINT)
            try:
                # It can't end while nobody reads what it draws.
                wait_for(lambda: has() and watching.poll() is not None, 60, "its end")
            finally:
                watching.kill()
    assert (watching.returncode, has("Traceback")) == (0, False)


@pytest.mark.parametrize(("width", "has_gpus"), [(80, False), (150, True)])
def test_each_run_has_one_line_under_a_warning_that_stays_in_sight(width, has_gpus):
    figures = {"step": 1234567, "max_steps": 2000000, "loss": 2.5, "tokens_per_second": 1234567, "cost": 9876}
    gpus = {"use": 95, "temperature": 70, "simulated": True}
    run = Listed(name="gpt-lr-0.0003-seed-1", status="running", state="running", gpus=gpus, **figures)
    console = Console(width=width, height=24, file=io.StringIO())
    console.print(screen(Look([watched_row(run, range(50))] * 30, 30, "timed out"), console))
    warning, _, *lines = console.file.getvalue().splitlines()
    assert ("out of date" in warning, len(lines)) == (True, 21)
    assert all("1,234,567 (61%)" in line and ("simulated 95%" in line) == has_gpus for line in lines)


def test_a_sparkline_has_at_most_ten_bars_whatever_the_losses():
    assert sparkline([8, 4, float("nan"), 1]) == "█▄▁"
    assert [len(sparkline(values)) for values in ([], [2.0], range(5000))] == [0, 1, 10]


def compared(name, loss, accuracy=0.5, **fields):
    fields = {"status": "done", "settings": {"train.model.kv_heads": None}, "step": 9} | fields
    return Compared(name=name, validation_loss=loss, evaluation={"piqa": accuracy}, **fields)


def test_results_come_first_and_rounded_and_only_a_finished_run_is_the_best():
    runs = [compared("a", 3.1234567, 0.7), compared("b", 2.9876543), compared("c", 1.0, status="failed")]
    rows = table_of(dumped := [dict(run) for run in runs])
    assert list(rows[0])[:4] == ["run", "status", "best", "validation loss"]
    assert list(rows[0].items())[-1] == ("train.model.kv_heads", "default")
    assert [(row["best"], row["validation loss"]) for row in rows] == [("", 3.123), ("★", 2.988), ("", 1)]
    assert best_values(dumped) == {"validation loss": 2.988, "piqa": 0.7}
    assert render_comparison(runs).count('class="number best"') == 2


def test_losses_of_other_tokenizers_or_data_choose_no_best_run():
    def best(unlike):
        runs = [compared("a", 2.0, bits_per_byte=1.1), compared("b", 3.0, bits_per_byte=0.9, unlike=unlike)]
        return (found := best_run([dict(run) for run in runs])) and found.run

    assert [best([]), best(["tokenizer"]), best(["tokenizer", "data"])] == ["a", "b", None]
