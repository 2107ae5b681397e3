"""What the flow does for the trl engine alone: it checks the rewards, and shows whether the method worked."""

import ast

from jobs.contract.alignment import Alignment, sent_name
from jobs.contract.errors import Mistake
from jobs.contract.suggest import did_you_mean
from tasks.lineage.base_model import reward_bases
from tasks.reporting.views import Table
from tasks.runtime.context import Context
from tasks.runtime.run import Run
from tasks.train.resolve import sent_files


def check_alignment(run: Run) -> None:
    train, data = run.settings.train, run.settings.data
    if train.engine != "trl":
        if data.format in ("pairs", "prompts"):
            raise Mistake(f"data.format: {data.format} is for train.engine: trl. Set that as well.")
        return
    if data.special_tokens:
        raise Mistake("data.special_tokens is not for the trl engine. Leave it out.")
    for file, name in train.trl.functions.values():
        _check_function(file, sent_files(run).contents.get(sent_name(file), b""), name)
    reward_bases(run)


def _check_function(file: str, source: bytes, name: str) -> None:
    """The file is read and not run, since it may import what only the cluster has."""
    try:
        nodes = list(ast.walk(ast.parse(source, file)))
    except SyntaxError as error:
        raise Mistake(f"train.trl.reward: {file}, line {error.lineno}: {error.msg}.") from error
    functions = [each.name for each in nodes if isinstance(each, ast.FunctionDef | ast.AsyncFunctionDef)]
    others = {each.asname or each.name for each in nodes if isinstance(each, ast.alias)}
    others |= {each.id for each in nodes if isinstance(each, ast.Name) and isinstance(each.ctx, ast.Store)}
    if others.isdisjoint({name, "*"}) and name not in functions:
        raise Mistake(f'train.trl.reward: {file} has no function "{name}".{did_you_mean(name, functions)}')


def present_alignment(ctx: Context, alignment: Alignment) -> None:
    first, last = alignment.first, alignment.last
    if alignment.method == "grpo":
        ctx.outputs(first_reward=first.get("reward"), final_reward=last.get("reward"))
    else:
        ctx.outputs(accuracy=last.get("accuracy"), margin=last.get("margin"))
    if "accuracy" in last:
        text = f"{last['accuracy']:.1%} of {alignment.held_out:,} held-out pairs"
        text += f", by a margin of {last['margin']:.3g}"
        ctx.report.headline("accuracy", text, section="model")
    if "reward" in first.keys() & last.keys():
        text = f"{first['reward']:.3g} to {last['reward']:.3g} on {alignment.held_out:,} held-out prompts"
        ctx.report.headline("reward", text, section="model")
    if rows := [each.model_dump() for each in alignment.samples]:
        ctx.report.publish(Table(key="train-answers", title="Answers to held-out prompts", rows=rows))
