"""A flow run's artifacts: one for each key, which a newer view replaces."""

import base64
import re
from uuid import UUID

from prefect.artifacts import Artifact, ImageArtifact, MarkdownArtifact, TableArtifact
from prefect.client.orchestration import get_client
from prefect.client.schemas.actions import ArtifactCreate, ArtifactUpdate
from prefect.client.schemas.filters import ArtifactFilter
from prefect.exceptions import ObjectNotFound, PrefectHTTPStatusError

from blocks.base_block import synchronously
from tasks.prefect.internals import current_run_ids
from tasks.reporting.charts import draw
from tasks.reporting.facts import HEADINGS
from tasks.reporting.views import Page, Table, Text, View


def as_markdown_text(value: object) -> str:
    """Text that Markdown shows as it is. Character references survive every renderer."""
    return re.sub(r"[^\w ,;%/=]|_", lambda match: f"&#{ord(match[0])};", str(value).replace("\n", " "))


def view_as_artifact(view: View, key: str) -> Artifact:
    title = as_markdown_text(view.title)
    if isinstance(view, Table):
        return TableArtifact(table=view.rows, key=key, description=title)
    if isinstance(view, Text):
        block = "".join(f"    {line}\n" for line in view.text.splitlines())
        return MarkdownArtifact(markdown=block, key=key, description=title)
    image = base64.b64encode(draw(view).encode()).decode()
    return ImageArtifact(image_url=f"data:image/svg+xml;base64,{image}", key=key, description=title)


def page_as_artifact(page: Page, key: str, link: str) -> Artifact:
    """The report's opening, and the way to the rest."""
    where = f"The report is {as_markdown_text(page.path)} on the cluster. `pretrain-flows fetch` copies it."
    lines = [f"[Open the whole report]({link})" if link else "", where]
    for section, facts in page.opening.items():
        items = (f"- **{as_markdown_text(f.label)}:** {as_markdown_text(f.text)}" for f in facts.values())
        lines += [f"### {HEADINGS[section]}", "\n".join(items)]
    markdown = "\n\n".join(filter(None, lines))
    return MarkdownArtifact(markdown=markdown, key=key, description=as_markdown_text(page.title))


class Artifacts:
    def __init__(self, flow_run: UUID | None = None) -> None:
        """`flow_run` is for a hook or a retry, which then replaces what the flow's process has left."""
        self._flow_run, self._ids = flow_run, dict[str | None, UUID]()

    def put(self, artifact: Artifact) -> None:
        data = synchronously(artifact.format)
        content = {"data": data, "description": artifact.description}
        with get_client(sync_client=True) as client:
            if known := self._ids.get(artifact.key) or self._left(artifact.key):
                self._ids[artifact.key] = known
                try:
                    return client.update_artifact(known, ArtifactUpdate(**content))
                except (ObjectNotFound, PrefectHTTPStatusError):
                    pass  # Someone has deleted it.
            task_run, flow_run = current_run_ids()
            owners = {"task_run_id": task_run, "flow_run_id": self._flow_run or flow_run}
            new = ArtifactCreate(type=artifact.type, key=artifact.key, **content, **owners)
            self._ids[artifact.key] = client.create_artifact(new).id
        return None

    def _left(self, key: str | None) -> UUID | None:
        if not self._flow_run:
            return None
        wanted = ArtifactFilter.model_validate(
            {"key": {"any_": [key]}, "flow_run_id": {"any_": [self._flow_run]}}
        )
        with get_client(sync_client=True) as client:
            found = client.read_artifacts(artifact_filter=wanted)
        return max(found, key=lambda each: each.created or 0).id if found else None
