"""CloudFormation stacks: each is made with its tags in one call, so a crash leaves nothing unclaimed."""

from dataclasses import dataclass

from blocks.provision.aws.account import Account, AwsRefusal, Reply
from blocks.provision.local import template
from blocks.provision.provisioner import ProvisionReport
from blocks.provision.shapes import not_ours, require_same
from blocks.provision.waiting import Pending, wait
from jobs.contract.errors import Mistake
from jobs.contract.failures import Cause

_READY = ("CREATE_COMPLETE", "UPDATE_COMPLETE", "UPDATE_ROLLBACK_COMPLETE")
_EMPTY = "ROLLBACK_COMPLETE"


def describe_stack(account: Account, name: str) -> Reply | None:
    try:
        stack = account.call("cloudformation", "describe_stacks", StackName=name)["Stacks"][0]
    except AwsRefusal as refusal:
        if "does not exist" in str(refusal):
            return None
        raise
    return None if stack["StackStatus"] == "DELETE_COMPLETE" else stack


def failed_events(account: Account, stack: Reply) -> str:
    """The stack's own reasons, the first cause first. What was cancelled because of them is left out."""
    failure = "DELETE_FAILED" if stack["StackStatus"] == "DELETE_FAILED" else "CREATE_FAILED"
    events = account.each(
        "cloudformation", "describe_stack_events", "StackEvents", StackName=stack["StackId"]
    )
    reasons = [
        f"  {event.get('LogicalResourceId')}: {reason}"
        for event in events
        if event.get("ResourceStatus") == failure
        and "cancelled" not in (reason := event.get("ResourceStatusReason", ""))
    ]
    return "\n".join(reasons[::-1][:5]) or f"  {stack.get('StackStatusReason', stack['StackStatus'])}"


@dataclass(frozen=True)
class Stack:
    account: Account
    part: str
    """Names its template too."""
    holds: str
    """In words, for lists of what exists."""

    @property
    def name(self) -> str:
        return f"pretrain-flows-{self.account.settings.name}-{self.part}"

    @property
    def body(self) -> str:
        return template(f"{self.part}.yaml")

    def __str__(self) -> str:
        return f"stack {self.name} ({self.holds})"

    def ours(self) -> Reply | None:
        stack = describe_stack(self.account, self.name)
        return stack if stack and self.account.owns(stack.get("Tags")) else None

    def check(self, **parameters: str) -> Reply | None:
        """The stack, if it exists. Refuses someone else's, or one that was made with other parameters."""
        stack = describe_stack(self.account, self.name)
        if stack and not self.account.owns(stack.get("Tags")):
            raise not_ours(f"The stack {self.name}")
        if stack and stack["StackStatus"] != _EMPTY:
            given = {entry["ParameterKey"]: entry["ParameterValue"] for entry in stack.get("Parameters", ())}
            require_same(f"The {self}", {key: given.get(key) for key in parameters}, parameters)
        return stack

    def ensure(self, report: ProvisionReport, **parameters: str) -> dict[str, str]:
        """Create or adopt it, and return its outputs."""
        stack = self.check(**parameters)
        if stack and stack["StackStatus"] in (_EMPTY, "DELETE_IN_PROGRESS"):
            # A stack that was rolled back holds nothing, and only blocks its name.
            self.delete(report)
            stack = None
        if not stack:
            self._create(report, parameters)
        stack = self._settled(report)
        if not stack:
            raise Mistake(f"Someone deleted the {self} while it was being made.")
        if stack["StackStatus"] not in _READY:
            raise Mistake(
                f"The {self} is {stack['StackStatus']}:\n{failed_events(self.account, stack)}", Cause.STACK
            )
        return outputs(stack)

    def delete(self, report: ProvisionReport) -> None:
        if not self.ours():
            return
        self.account.call("cloudformation", "delete_stack", StackName=self.name)
        if stack := self._settled(report):
            raise Mistake(f"Can't delete the {self}:\n{failed_events(self.account, stack)}", Cause.STACK)

    def _create(self, report: ProvisionReport, parameters: dict[str, str]) -> None:
        try:
            self.account.call(
                "cloudformation",
                "create_stack",
                StackName=self.name,
                TemplateBody=self.body,
                Parameters=[
                    {"ParameterKey": key, "ParameterValue": value} for key, value in parameters.items()
                ],
                Capabilities=["CAPABILITY_IAM"],
                Tags=self.account.tags,
            )
            report.note(f"Creating the {self}.")
        except AwsRefusal as refusal:
            if refusal.code != "AlreadyExistsException":
                raise
            self.check(**parameters)

    def _settled(self, report: ProvisionReport) -> Reply | None:
        def look() -> Reply | Pending | None:
            stack = describe_stack(self.account, self.name)
            return Pending(stack["StackStatus"]) if stack and "IN_PROGRESS" in stack["StackStatus"] else stack

        return wait(f"stack {self.name}", look, report, self.account.settings.timeout)


def outputs(stack: Reply) -> dict[str, str]:
    return {entry["OutputKey"]: entry["OutputValue"] for entry in stack.get("Outputs", ())}
