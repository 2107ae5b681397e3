"""The trl engine's settings, and what its checkpoints say of how the alignment went."""

from pathlib import PurePosixPath
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field

from jobs.contract.settings import CommaSeparated, Settings

Method = Literal["dpo", "reward", "grpo"]
ANSWER_CHECK = "answer"
"""The built-in reward."""
RECORDS = ".records"
"""The ending of a shard's file of pairs or prompts, which has a line of JSON for each row."""
_USUAL_ANSWER_TOKENS, _USUAL_GENERATIONS = 512, 8


class TrlSettings(Settings):
    """Alignment with TRL. Its other options go in `train.overrides`."""

    method: Method = Field("dpo", description="dpo and reward learn from pairs, and grpo from prompts.")
    reward: Annotated[list[str], CommaSeparated] = Field(
        [],
        description="For grpo, one or more of: FILE.py:FUNCTION, answer (a check of final answers), and a "
        "run of method reward as NAME or NAME@STEP. Their scores are added up.",
    )
    files: list[str] = Field([], description="More files and folders of this machine that the rewards need.")
    files_from: str = Field("", description="Where the files start from. By default, beside the run file.")

    @property
    def functions(self) -> dict[str, tuple[str, str]]:
        """The file and the name of each reward that is a function of the user's."""
        parts = {each: each.rpartition(":") for each in self.reward if ".py:" in each}
        return {each: (file, name) for each, (file, _, name) in parts.items()}

    @property
    def reward_runs(self) -> list[str]:
        return [each for each in self.reward if each != ANSWER_CHECK and each not in self.functions]

    @property
    def sent_files(self) -> list[str]:
        own = (file for file, _ in self.functions.values() if sent_name(file) not in self.files)
        return list(dict.fromkeys([*self.files, *own]))


def sent_name(file: str) -> str:
    """The path of a file in the job's working folder."""
    path = PurePosixPath(file)
    return path.name if file.startswith(("/", "~")) or ".." in path.parts else str(path)


def answer_tokens(options: dict[str, Any], context: int) -> int:
    """The longest answer that GRPO generates. The rest of the context is the prompt's."""
    return int(options.get("max_completion_length") or min(_USUAL_ANSWER_TOKENS, context // 2))


def rows_a_record(method: Method, options: dict[str, Any]) -> int:
    """TRL counts a batch in GRPO's answers, and otherwise in pairs."""
    return int(options.get("num_generations") or _USUAL_GENERATIONS) if method == "grpo" else 1


class Sample(BaseModel):
    """A held-out prompt, with the model's likeliest answers."""

    prompt: str
    before: str
    after: str = ""


class Alignment(BaseModel):
    method: Method
    tokens: int = 0
    held_out: int = 0
    """How many records the scores are of."""
    first: dict[str, float] = {}
    """The scores on held-out records before the first step."""
    last: dict[str, float] = {}
    """The same at the latest validation."""
    samples: list[Sample] = []
    telling: list[str] = []
    """The rewards that have given two answers to a prompt different scores."""
    has_learnt: bool = False
    """Some step has had a gradient."""
