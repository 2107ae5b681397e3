"""The command line. A command's module is imported only when it is used."""

import io
import os
import sys
from typing import TYPE_CHECKING, NoReturn

if TYPE_CHECKING:
    from cyclopts import App

_COMMANDS = {
    "init": "Write a commented run file and cluster file.",
    "check": "Try a cluster's connection, scheduler, disk and interpreter.",
    "pretrain": "Run the pipeline, or carry on where it stopped.",
    "resume": "Carry on with a run, from the settings in its folder.",
    "sweep": "Run the pipeline for each combination of some settings' values.",
    "runs": "List a cluster's runs.",
    "status": "Show where a run stands.",
    "logs": "Print the log of a run's job.",
    "fetch": "Copy a run's report and TensorBoard files, or its model, to this machine.",
    "evaluate": "Measure any kept checkpoint of a run.",
    "export": "Export any kept checkpoint of a run.",
    "generate": "Print a model's continuation of a prompt.",
    "compare": "Show runs side by side, and write a page with their curves.",
    "clean": "Show what takes the space, and remove what is safe to.",
    "cancel": "Stop a run and its jobs.",
    "validate": "Test the nodes, and name the bad ones.",
    "read-log": "Judge a saved dcgmi or all_reduce_perf output.",
    "provision": "Create a cluster in a cloud.",
    "teardown": "Delete a cluster that `provision` created.",
    "serve": "Serve the flows and nightly validation in Prefect's UI.",
    "save-cluster": "Save a cluster file as a Prefect block.",
    "import-launcher": "Turn a NeMo launcher's config into a run file and a cluster file.",
}
_EXAMPLES = {
    "": [
        "pretrain",
        "init --platform aws-p5",
        "pretrain run.yaml --dry-run",
        "validate --cluster cluster.yaml",
    ],
    "init": ["init --platform aws-p5", "init my-run --platform kubernetes"],
    "check": ["check --cluster cluster.yaml"],
    "pretrain": [
        "pretrain",
        "pretrain --set data.source='texts/*.jsonl.zst'",
        "pretrain run.yaml --set train.max_steps=500 --dry-run",
        "pretrain run.yaml --detach",
        "pretrain run.yaml --stages convert,export",
    ],
    "resume": ["resume gpt --cluster cluster.yaml --detach"],
    "status": ["status run.yaml --json", "status gpt --cluster cluster.yaml"],
    "logs": ["logs run.yaml --stage train --follow"],
    "sweep": ["sweep run.yaml --vary train.optimizer.lr=3e-4,6e-4,1e-3 --at-once 3 --detach"],
    "runs": ["runs --cluster cluster.yaml"],
    "fetch": ["fetch run.yaml --to reports/gpt", "fetch gpt --cluster cluster.yaml --model --format onnx"],
    "evaluate": ["evaluate gpt@5000 --cluster cluster.yaml --set evaluate.tasks=piqa"],
    "export": ["export gpt@best --cluster cluster.yaml --set export.formats=gguf"],
    "generate": ["generate gpt --cluster cluster.yaml --prompt 'Once upon a time'"],
    "compare": ["compare gpt-a gpt-b --cluster cluster.yaml", "compare gpt-sweep --cluster cluster.yaml"],
    "clean": ["clean --cluster cluster.yaml --dry-run", "clean gpt --cluster cluster.yaml --yes"],
    "cancel": ["cancel run.yaml"],
    "validate": ["validate --cluster mock", "validate --cluster cluster.yaml --nodelist 'gpu-[01-08]'"],
    "read-log": ["read-log all_reduce.log --json"],
    "provision": ["provision --cluster cluster.yaml --dry-run"],
    "teardown": ["teardown --cluster cluster.yaml --yes"],
    "serve": ["serve", "serve schedules.yaml --work-pool login-node"],
    "save-cluster": ["save-cluster cluster.yaml prod"],
    "import-launcher": ["import-launcher launcher_scripts/conf"],
}


def _examples(command: str) -> str:
    return "Examples:\n" + "\n".join(f"  pretrain-flows {example}" for example in _EXAMPLES[command])


def _app() -> "App":
    from cyclopts import App, Parameter

    app = App(
        name="pretrain-flows",
        help="From a GPU cluster to a trained, checked and exported language model.",
        help_epilogue=_examples(""),
        help_format="plaintext",
        version=_version,
        default_parameter=Parameter(negative=(), show_default=False),
    )
    for position, (name, summary) in enumerate(_COMMANDS.items()):
        function = name.replace("-", "_")
        app.command(
            f"flows.cli.{function}:{function}",
            name=name,
            help=summary,
            help_epilogue=_examples(name),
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
