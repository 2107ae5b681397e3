"""Messages through a Prefect notification block."""

import json
from collections.abc import Callable
from typing import Any

from blocks.secrets import carried
from jobs.contract.errors import Mistake
from tasks.prefect.internals import class_at, class_path
from tasks.reporting.report import Report


def load_notifier(block: str) -> Any:
    from prefect.blocks import notifications  # noqa: F401  Registers the notification blocks' classes.
    from prefect.blocks.core import Block

    if packed := carried(f"notify:{block}"):
        kind, fields = json.loads(packed)
        return class_at(kind)(**fields)
    try:
        notifier = Block.load(block)
    except (ValueError, KeyError) as error:
        raise Mistake(f'notify: Prefect has no block "{block}". Name one as slack-webhook/NAME.') from error
    if not hasattr(notifier, "notify"):
        raise Mistake(f'notify: "{block}" is not a notification block.')
    return notifier


def pack_notifier(block: str) -> dict[str, str]:
    """The block as a secret to carry, for a flow that can't reach the server that keeps it."""
    notifier = load_notifier(block)
    fields = notifier.model_dump(mode="json", context={"include_secrets": True})
    return {f"notify:{block}": json.dumps([class_path(type(notifier)), fields])}


def send_notification(
    block: str, subject: str, body: str, report: Report, loaded: Callable[[], Any] | None = None
) -> bool:
    """Returns whether it was sent."""
    try:
        notifier = loaded() if loaded else load_notifier(block)
        notifier.notify(report.redact(body), subject=report.redact(subject))
    except Exception as error:
        # A chat service's outage must not end a run. Its error's text may hold the webhook's secret URL.
        report.note(f"The notification through {block} wasn't sent ({type(error).__name__}).")
        return False
    return True
