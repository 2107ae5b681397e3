"""The command line. A command's module is imported only when it is used."""

import io
import os
import sys
from typing import TYPE_CHECKING, NamedTuple, NoReturn

if TYPE_CHECKING:
    from cyclopts import App


class _Command(NamedTuple):
    module: str
    """The module of this folder that has a function with the command's name."""
    summary: str
    examples: list[str]


_COMMANDS = {
    "init": _Command(
        "settings_files",
        "Write a commented run file and cluster file.",
        ["init --platform aws-p5", "init my-run --platform kubernetes"],
    ),
    "check": _Command(
        "clusters",
        "Try a cluster's connection, scheduler, disk and interpreter.",
        ["check --cluster cluster.yaml"],
    ),
    "plan": _Command(
        "planning",
        "Turn GPUs and days, GPU-hours or money into a run file.",
        [
            "plan --gpus 64 --days 10 --to run.yaml",
            "plan data.yaml --cost 40000 --parameters 3B --cluster cluster.yaml",
        ],
    ),
    "tune": _Command(
        "planning", "Find the fastest layout on the real nodes.", ["tune run.yaml --to tuned.yaml"]
    ),
    "forecast": _Command(
        "planning",
        "Predict a run's final loss from a ladder of small ones.",
        ["forecast run.yaml --set forecast.share=0.02"],
    ),
    "pretrain": _Command(
        "pretrain",
        "Run the pipeline, or carry on where it stopped.",
        [
            "pretrain",
            "pretrain --set data.source='texts/*.jsonl.zst'",
            "pretrain run.yaml --set train.max_steps=500 --dry-run",
            "pretrain run.yaml --detach",
            "pretrain run.yaml --stages convert,export",
        ],
    ),
    "resume": _Command(
        "pretrain",
        "Carry on with a run, from the settings in its folder.",
        ["resume gpt --cluster cluster.yaml --detach"],
    ),
    "sweep": _Command(
        "pretrain",
        "Run the pipeline for each combination of some settings' values.",
        ["sweep run.yaml --vary train.optimizer.lr=3e-4,6e-4,1e-3 --at-once 3 --detach"],
    ),
    "runs": _Command("runs", "List a cluster's runs.", ["runs --cluster cluster.yaml"]),
    "status": _Command(
        "runs", "Show where a run stands.", ["status run.yaml --json", "status gpt --cluster cluster.yaml"]
    ),
    "logs": _Command("runs", "Print the log of a run's job.", ["logs run.yaml --stage train --follow"]),
    "fetch": _Command(
        "files",
        "Copy a run's report and TensorBoard files, or its model, to this machine.",
        ["fetch run.yaml --to reports/gpt", "fetch gpt --cluster cluster.yaml --model --format onnx"],
    ),
    "evaluate": _Command(
        "model",
        "Measure any kept checkpoint of a run, or a published model.",
        [
            "evaluate gpt@5000 --cluster cluster.yaml --set evaluate.tasks=piqa",
            "evaluate Qwen/Qwen3-0.6B-Base --like gpt --cluster cluster.yaml",
        ],
    ),
    "average": _Command(
        "derived_runs",
        "Make a model from the mean of some kept checkpoints.",
        ["average gpt@8000 gpt@9000 gpt@10000 --name gpt-mean --cluster cluster.yaml"],
    ),
    "export": _Command(
        "model",
        "Export any kept checkpoint of a run.",
        ["export gpt@best --cluster cluster.yaml --set export.formats=gguf"],
    ),
    "generate": _Command(
        "model",
        "Print a model's continuation of a prompt.",
        ["generate gpt --cluster cluster.yaml --prompt 'Once upon a time'"],
    ),
    "inspect": _Command(
        "inspection",
        "Show the text that a step was trained on, and where it came from.",
        [
            "inspect gpt@5210 --cluster cluster.yaml",
            "inspect gpt@5210 --cluster cluster.yaml --skipped --json",
        ],
    ),
    "compare": _Command(
        "runs",
        "Show runs side by side, and write a page with their curves.",
        ["compare gpt-a gpt-b --cluster cluster.yaml", "compare gpt-sweep --cluster cluster.yaml"],
    ),
    "clean": _Command(
        "files",
        "Show what takes the space, and remove what is safe to.",
        ["clean --cluster cluster.yaml --dry-run", "clean gpt --cluster cluster.yaml --yes"],
    ),
    "cancel": _Command("runs", "Stop a run and its jobs.", ["cancel run.yaml"]),
    "validate": _Command(
        "validate",
        "Test the nodes, and name the bad ones.",
        ["validate --cluster mock", "validate --cluster cluster.yaml --nodelist 'gpu-[01-08]'"],
    ),
    "read-log": _Command(
        "validate", "Judge a saved dcgmi or all_reduce_perf output.", ["read-log all_reduce.log --json"]
    ),
    "provision": _Command(
        "clusters", "Create a cluster in a cloud.", ["provision --cluster cluster.yaml --dry-run"]
    ),
    "setup": _Command(
        "setup",
        "Install the operators that a Kubernetes cluster lacks.",
        ["setup --cluster cluster.yaml --dry-run"],
    ),
    "teardown": _Command(
        "clusters", "Delete a cluster that `provision` created.", ["teardown --cluster cluster.yaml --yes"]
    ),
    "serve": _Command(
        "serve",
        "Serve the flows and nightly validation in Prefect's UI.",
        ["serve", "serve schedules.yaml --work-pool login-node"],
    ),
    "save-cluster": _Command(
        "settings_files", "Save a cluster file as a Prefect block.", ["save-cluster cluster.yaml prod"]
    ),
    "import-launcher": _Command(
        "settings_files",
        "Turn a NeMo launcher's config into a run file and a cluster file.",
        ["import-launcher launcher_scripts/conf"],
    ),
}
_FIRST_EXAMPLES = [
    "pretrain",
    "init --platform aws-p5",
    "pretrain run.yaml --dry-run",
    "validate --cluster cluster.yaml",
]


def _epilogue(examples: list[str]) -> str:
    return "Examples:\n" + "\n".join(f"  pretrain-flows {example}" for example in examples)


def _app() -> "App":
    from cyclopts import App, Parameter

    app = App(
        name="pretrain-flows",
        help="From a GPU cluster to a trained, checked and exported language model.",
        help_epilogue=_epilogue(_FIRST_EXAMPLES),
        help_format="plaintext",
        version=_version,
        default_parameter=Parameter(negative=(), show_default=False),
    )
    for position, (name, command) in enumerate(_COMMANDS.items()):
        function = name.replace("-", "_")
        app.command(
            f"flows.cli.{command.module}:{function}",
            name=name,
            help=command.summary,
            help_epilogue=_epilogue(command.examples),
            sort_key=position,
        )
    return app


def _version() -> str:
    from importlib.metadata import version

    return version("pretrain-flows")


def main(*command: str) -> NoReturn:
    """Run the command line. A command returns its exit code, or None for 0."""
    from cyclopts import CycloptsError

    from flows.cli.local_prefect import leave_if_prefect_is_gone
    from flows.cli.output import fail
    from jobs.contract.errors import PretrainError

    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    arguments = [*command, *sys.argv[1:]]
    try:
        code = _app()(arguments, exit_on_error=False, print_error=False, result_action="return_value") or 0
    except (CycloptsError, PretrainError) as error:
        # A validation that couldn't be made is an error; `failed` would speak of the nodes.
        status = "error" if arguments[:1] in (["validate"], ["read-log"]) else "failed"
        code = fail(str(error), as_json="--json" in arguments, status=status)
    except KeyboardInterrupt:
        code = 1
    except BrokenPipeError:
        # As in `| head`. Python flushes standard output once more as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        code = 1
    leave_if_prefect_is_gone(code)
    sys.exit(code)
