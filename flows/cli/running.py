"""Running a flow, or its dry run, in front of a person."""

import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import copy_context
from typing import Any

import yaml

from flows.cli.dry_summary import closing_sections
from flows.cli.local_prefect import leave, use_prefect
from flows.cli.output import print_json
from jobs.contract.errors import Mistake
from tasks.prefect.server import server_answers
from tasks.reporting.console import ConsoleDisplay, new_console, printable
from tasks.reporting.report import Display, displaying, in_flow
from tasks.reporting.state import RunState

_MANIFEST = "---\napiVersion:"


class PrefectGone(Mistake):
    """Prefect's server stopped answering during a flow."""


@contextmanager
def on_console() -> Iterator[ConsoleDisplay]:
    """Import and call the flow inside this. SIGTERM arrives as `SystemExit`, and Ctrl-C as itself."""
    with new_console(stderr=True).status("Starting Prefect"):
        use_prefect()
    import httpx
    from prefect.exceptions import TerminationSignal

    console = ConsoleDisplay()
    try:
        with displaying(console):
            yield console
    except TerminationSignal as signal:
        raise SystemExit(1) from signal
    except httpx.HTTPError as error:
        raise PrefectGone(
            f"Prefect's server failed ({error!r}). Run the same command to carry on."
        ) from error
    finally:
        console.close()


class Conclusion(Display):
    """Calls `conclude` once with the pipeline's error, if any: without Prefect, if its server has gone."""

    def __init__(self, conclude: Callable[[RunState | None, BaseException | None], int]) -> None:
        self._conclude, self._once = conclude, threading.Lock()
        self._ending: tuple[RunState, BaseException | None] | None = None
        self._state: RunState | None = None

    def changed(self, state: RunState) -> None:
        self._state = state

    def ended(self, state: RunState, error: BaseException | None) -> None:
        self._ending = state, error
        if in_flow():
            threading.Thread(target=copy_context().run, args=(self._watch,), daemon=True).start()

    def of(self, call: Callable[[], object]) -> int:
        """The exit code."""
        error = None
        try:
            with displaying(self):
                call()
        except BaseException as raised:
            error = raised
        self._once.acquire()
        # Prefect only shows what happens, so the run stands as it ended.
        return self._conclude(*self._ending or (self._state, error))

    def _watch(self) -> None:
        time.sleep(1)
        while not self._once.locked() and server_answers():
            time.sleep(1)
        if self._ending and self._once.acquire(blocking=False):
            code = 1
            try:
                code = self._conclude(*self._ending)
            except Exception:
                traceback.print_exc()
            finally:
                leave(code)


class _Shown(Display):
    def __init__(self, sections: list[dict[str, str]]) -> None:
        self.sections = sections

    def show(self, title: str, text: str) -> None:
        self.sections.append({"title": title, "text": text})

    def note(self, stage: str, text: str) -> None:
        self.show(f"{stage}: note" if stage else "note", text)


def print_dry_run(show: Callable[[], dict[str, Any] | None], settings: dict[str, Any], as_json: bool) -> None:
    """Print the resolved `settings`, by title, and all that `show` tells the displays.

    `show` may return more of the JSON, and settings that it has completed.
    """
    shown = _Shown([])
    with displaying(shown):
        found = show() or {}
    if as_json:
        print_json({"status": "dry-run", **settings, **found, "sections": shown.sections})
        return
    settings = {title: found.get(title, values) for title, values in settings.items()}
    dumped = {
        title: yaml.safe_dump(values, sort_keys=False, allow_unicode=True)
        for title, values in settings.items()
    }
    told = [*shown.sections, *closing_sections(settings, shown.sections)]
    sections = [*dumped.items(), *((section["title"], section["text"]) for section in told)]
    has_manifests = any(text.startswith(_MANIFEST) for _, text in sections)
    for title, text in sections:
        if has_manifests and not text.startswith(_MANIFEST):
            # As comments, so that kubectl can read the whole output.
            text = "\n".join(f"# {line}" for line in text.splitlines())
        print(printable(f"# ---- {title} ----\n{text.rstrip()}\n"))
