"""The `pcluster` command, which answers in JSON on standard output even when it fails."""

import json
import os
import tempfile
from pathlib import Path

from blocks.provision.aws.account import Reply
from blocks.provision.fields import ParallelClusterFields
from blocks.provision.local import as_yaml
from blocks.provision.tools import ask, require_tools, tail
from jobs.contract.errors import Mistake, TransientError
from jobs.contract.failures import Cause

_ABSENT = ("does not exist", "No image or stack associated")
_TRANSIENT = ("Rate exceeded", "Throttl", "Could not connect", "timeout on endpoint", "Connection was closed")


class Pcluster:
    def __init__(self, settings: ParallelClusterFields) -> None:
        self._settings, self._command = settings, os.path.expanduser(settings.pcluster)

    def require(self, to_create: bool) -> None:
        how = "`pip install aws-parallelcluster six`, in any environment; provision.pcluster takes its path"
        node = {"node": "install Node.js, with which pcluster writes its templates"} if to_create else {}
        require_tools({self._command: how, **node})

    def describe(self, *arguments: str) -> Reply | None:
        try:
            return self.call(*arguments)
        except Mistake as mistake:
            if any(words in str(mistake) for words in _ABSENT):
                return None
            raise

    def submit(self, *arguments: str, config: Reply) -> list[str]:
        """Run a command whose last argument takes a config, and return its warnings."""
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "config.yaml")
            path.write_text(as_yaml(config), encoding="utf-8")
            try:
                return _findings(self.call(*arguments, str(path)), "WARNING")
            except Mistake as mistake:
                # A rival flow was first. The caller looks at what it made.
                if " already exists" not in str(mistake).splitlines()[0]:
                    raise
                return []

    def call(self, *arguments: str) -> Reply:
        profile = {"AWS_PROFILE": self._settings.profile} if self._settings.profile else {}
        result = ask([self._command, *arguments, "--region", self._settings.region], env=profile)
        try:
            # Warnings about Node.js's version may come first.
            reply = json.loads(result.stdout[result.stdout.index("{") :])
        except ValueError as error:
            said = tail(result.stdout + result.stderr)
            raise Mistake(f"pcluster {arguments[0]} ended with code {result.returncode}:\n{said}") from error
        if result.returncode == 0:
            return reply
        message = "\n  ".join(
            [f"pcluster {arguments[0]}: {reply.get('message')}", *_findings(reply, "ERROR")]
        )
        raise (TransientError if any(words in message for words in _TRANSIENT) else Mistake)(
            message, Cause.PCLUSTER
        )


def _findings(reply: Reply, level: str) -> list[str]:
    findings = reply.get("configurationValidationErrors") or reply.get("validationMessages") or ()
    return [
        f"{finding.get('type')}: {finding['message']}" for finding in findings if finding["level"] == level
    ]
