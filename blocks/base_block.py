"""What all our Prefect blocks share."""

import base64
from typing import Any

from prefect.blocks.core import Block
from pydantic import ConfigDict

_LOGO = (
    '<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 24 24" fill="#2563eb">'
    '<path d="M2 2h9v9H2zM13 2h9v9h-9zM2 13h9v9H2zM13 13h9v9h-9z"/></svg>'
)


class BaseBlock(Block):
    # Prefect's own blocks take any key, which would let a misspelt one pass.
    model_config = ConfigDict(extra="forbid")
    # Without a logo the UI shows a broken image.
    _logo_url: Any = "data:image/svg+xml;base64," + base64.b64encode(_LOGO.encode()).decode()
