"""Messages through a Prefect notification block."""

from typing import Any

from jobs.contract.errors import Mistake
from tasks.reporting.report import Report


def load_notifier(block: str) -> Any:
    from prefect.blocks import notifications  # noqa: F401  Registers the notification blocks' classes.
    from prefect.blocks.core import Block

    try:
        notifier = Block.load(block)
    except (ValueError, KeyError) as error:
        raise Mistake(f'notify: Prefect has no block "{block}". Name one as slack-webhook/NAME.') from error
    if not hasattr(notifier, "notify"):
        raise Mistake(f'notify: "{block}" is not a notification block.')
    return notifier


def send_notification(block: str, subject: str, body: str, report: Report) -> bool:
    """Returns whether it was sent."""
    try:
        load_notifier(block).notify(report.redact(body), subject=report.redact(subject))
    except Exception as error:
        # A chat service's outage must not end a run. Its error's text may hold the webhook's secret URL.
        report.note(f"The notification through {block} wasn't sent ({type(error).__name__}).")
        return False
    return True
