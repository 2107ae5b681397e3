"""What a forecast says, as it is kept for the run's training to be compared with."""

from bisect import bisect_left

from pydantic import BaseModel

from blocks.cluster import Files
from jobs.contract.fingerprints import fingerprint
from jobs.contract.recipe import Recipe
from jobs.contract.records import Record
from tasks.reporting.summary import Row
from tasks.runtime.ledger import read_record, write_record
from tasks.settings import SWEEP_SUFFIX

_FROM_PROGRESS = 0.3
"""Before this share of a run, its loss says more about its warm-up than about its end."""
_MARGIN = 0.02


class Expected(BaseModel):
    progress: float
    """The share of the run's steps."""
    loss: float
    low: float
    high: float


class Measured(BaseModel):
    run: str
    parameters: int
    tokens: int
    compute: float
    """As a share of the run's, outside the embeddings."""
    loss: float
    fitted: float


class Forecast(Record):
    key: str
    steps: int
    curve: list[Expected]
    ladder: list[Measured]
    law: list[tuple[float, float]]
    """Some of its points, by compute."""
    share: float
    """Of the run's compute, that the ladder took."""
    doubt: str = ""

    @property
    def final(self) -> Expected:
        return self.curve[-1]

    def lines(self) -> dict[str, list[tuple[float, float]]]:
        """For the chart of the run's loss."""
        parts = {"forecast": "loss", "forecast, low": "low", "forecast, high": "high"}
        return {
            name: [(round(each.progress * self.steps), getattr(each, part)) for each in self.curve]
            for name, part in parts.items()
        }

    def departure(self, step: int, loss: float) -> str:
        """How a validation loss leaves the forecast, if it does and that can be told."""
        if self.doubt or not _FROM_PROGRESS <= step / self.steps <= 1:
            return ""
        place = bisect_left([each.progress for each in self.curve], step / self.steps - 1e-9)
        around = self.curve[max(0, place - 1) : place + 1]
        near = around[-1:] if abs(around[-1].progress * self.steps - step) < 1 else around
        low, high = min(each.low for each in near), max(each.high for each in near)
        if (1 - _MARGIN) * low <= loss <= (1 + _MARGIN) * high:
            return ""
        return f"At step {step:,} the loss is {loss:.3f}, and the forecast was {low:.3f} to {high:.3f}."

    def in_words(self) -> str:
        final = self.final
        told = (
            f"The run should end at a validation loss of {final.loss:.3f}, between {final.low:.3f} and "
            f"{final.high:.3f}. The ladder took {self.share:.1%} of its compute."
        )
        return f"{told} The fit is poor, since {self.doubt}. Raise forecast.share." if self.doubt else told

    def rows(self) -> list[Row]:
        return [each.model_dump(exclude={"compute"}) for each in self.ladder]


def forecast_key(recipe: Recipe) -> str:
    """What a forecast holds for. The plan's vocabulary is only a guess, so it doesn't count."""
    shape, optimizer = recipe.model.model_dump(exclude={"vocab_size"}), recipe.optimizer
    return fingerprint(shape, recipe.max_steps, recipe.global_batch_size, optimizer.name, optimizer.lr)


def sweep_name(run: str) -> str:
    return f"{run}-forecast{SWEEP_SUFFIX}"


def keep_forecast(files: Files, run_dir: str, forecast: Forecast) -> None:
    write_record(files, f"{sweep_name(run_dir)}/forecast.json", forecast)


def kept_forecast(files: Files, run_dir: str, recipe: Recipe) -> Forecast | None:
    """None also where the run has been changed since."""
    found = read_record(files, f"{sweep_name(run_dir)}/forecast.json", Forecast)
    return found if found and found.key == forecast_key(recipe) else None
