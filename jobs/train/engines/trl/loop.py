"""The session of the trl engine, which a TRL trainer calls around each of its steps."""

import shutil
from typing import Any

import torch
import transformers
from transformers import PrinterCallback, TrainerCallback

from jobs.contract.alignment import Alignment, Sample, answer_tokens
from jobs.contract.errors import Mistake
from jobs.contract.events import emit
from jobs.contract.train import TrainedModel, TrainJob
from jobs.train.data.order import mix
from jobs.train.engines.torch.checkpoint_files import DistributedFiles
from jobs.train.engines.trl.learner import TrlLearner
from jobs.train.engines.trl.rewards import Row, rewards_of
from jobs.train.engines.trl.start import start_folder
from jobs.train.engines.trl.trainers import Rows, build_trainer
from jobs.train.metrics import Scored
from jobs.train.pacing import has_ended
from jobs.train.recovery.watchdog import Watchdog
from jobs.train.session import StepShares, TrainingSession
from jobs.train.world import World

_SCORES = {
    "dpo": {"rewards/accuracies": "accuracy", "rewards/margins": "margin"},
    "reward": {"accuracy": "accuracy", "margin": "margin"},
    "grpo": {
        "reward": "reward",
        "completions/mean_length": "length",
        "completions/clipped_ratio": "cut",
        "kl": "divergence",
    },
}
"""By method, our name for each of TRL's metrics that is shown."""
_SAMPLES, _SAMPLE_TOKENS, _SAMPLE_CHARACTERS = 4, 128, 1000
_RECORDS_FOR_COLUMNS = 1000
_STEPS_TO_WARN, _STEPS_TO_GIVE_UP = 10, 50
"""For a reward that scores all answers alike. A hard task may take a while to give its first success."""


def align(job: TrainJob, world: World, watchdog: Watchdog, began: float) -> TrainedModel | None:
    """Train to the end. The leading rank returns the result."""
    transformers.logging.disable_progress_bar()
    session = _Session(job, world, watchdog, began)
    return session.run(lambda _: session.train())


class _Session(TrainingSession, TrainerCallback):
    def train(self) -> None:
        job, batch, method = self.job, self.job.recipe.global_batch_size, self.job.settings.trl.method
        self.standing.alignment = self._alignment = self.standing.alignment or Alignment(method=method)
        self._start, self._tokens = start_folder(job, self.world), 0
        held_out = self._validation
        self._held_out: list[Any] = [
            held_out.sequences[n][row] for n, count in held_out.counts.items() for row in range(count)
        ]
        rewards = rewards_of(job, self.world.device, lambda: self.standing.step, self._columns())
        self._trainer = trainer = build_trainer(job, self.world, self._start, rewards)
        taken = self.standing.step * batch
        sequences: Any = self.sequences
        trainer.train_dataset = Rows(
            method, job.recipe.max_steps * batch - taken, lambda n: sequences[taken + n]
        )
        trainer.eval_dataset = Rows(method, len(self._held_out), self._held_out.__getitem__)
        trainer.remove_callback(PrinterCallback)
        trainer.add_callback(self)
        trainer.train()
        if self.world.leads and self._finished:
            shutil.rmtree(self._start, ignore_errors=True)

    def _columns(self) -> set[str]:
        count = min(_RECORDS_FOR_COLUMNS, self._in_first_order.size) * bool(self.job.settings.trl.functions)
        records: list[Any] = [self._in_first_order[number] for number in range(count)]
        return {name for each in records for name in each["columns"]}

    def on_train_begin(self, *given: Any, **more: Any) -> None:
        self._learner = TrlLearner(self._trainer, self.job, self.world, self._start, self.standing.step)
        files = DistributedFiles(self._learner, self.world, self.job.settings.lora)
        if self.standing.path:
            files.load(self.standing.path)
        self.begin(self._learner, files)
        if not self.standing.step and self._held_out:
            self._alignment.first, self._alignment.held_out = self._measure()[1], len(self._held_out)
            self._alignment.samples = [
                Sample(prompt=_shown(row["asked"]), before=self._answer(row)) for row in self._sampled
            ]
            self._watchdog.expect("starting", pauses=False)

    def on_step_begin(self, *given: Any, **more: Any) -> None:
        self.before_step()
        step = self.standing.step + 1
        # Sampling and dropout then need no saved state.
        torch.manual_seed(mix(self.job.settings.seed, step, self.world.rank))
        self._learner.set_rate(self.job.recipe.optimizer.rate(step))

    def on_log(self, arguments: Any, state: Any, control: Any, logs: dict[str, Any], **more: Any) -> None:
        """TRL logs after each step, with means over all ranks."""
        if "loss" not in logs:
            return
        tokens, self._tokens = int(logs["num_tokens"]) - self._tokens, int(logs["num_tokens"])
        self._alignment.tokens += tokens
        self._watch_rewards(logs)
        loss, norm = (
            torch.tensor(logs.get(name, 0.0) * self.world.leads, device=self.world.device)
            for name in ("loss", "grad_norm")
        )
        control.should_training_stop = self.after_step(
            StepShares(loss, norm, 1, scored=Scored(self._scores(logs), tokens))
        )

    def on_prediction_step(self, *given: Any, **more: Any) -> None:
        self._watchdog.expect("validating")

    def _scores(self, logs: dict[str, Any], prefix: str = "") -> dict[str, float]:
        trl = self.job.settings.trl
        names = _SCORES[trl.method] | {
            f"rewards/{each}/mean": f"reward {each}" for each in trl.reward if trl.reward[1:]
        }
        return {
            ours: float(f"{logs[prefix + name]:.6g}")
            for name, ours in names.items()
            if logs.get(prefix + name) is not None
        }

    def _watch_rewards(self, logs: dict[str, Any]) -> None:
        rewards, step, alignment = self.job.settings.trl.reward, self.standing.step + 1, self._alignment
        # GRPO learns only from differences between the answers to one prompt.
        if (logs.get("frac_reward_zero_std") or 0) < 1:
            alignment.telling = [
                n for n in rewards if n in alignment.telling or logs.get(f"rewards/{n}/differs")
            ]
        last = self.standing.timed_cooldown.end if self.standing.timed_cooldown else self.job.recipe.max_steps
        flat = " and ".join(name for name in rewards if name not in alignment.telling)
        told = f"In {step} steps, the reward {flat} has given all answers to a prompt the same score"
        if flat and not alignment.telling and step >= min(_STEPS_TO_GIVE_UP, last):
            raise Mistake(f"{told}, so nothing was learnt. Check it, the prompts and max_completion_length.")
        alignment.has_learnt |= bool(logs.get("grad_norm"))
        if rewards and not alignment.has_learnt and step >= min(_STEPS_TO_GIVE_UP, last):
            raise Mistake(
                f"In {step} steps, every gradient has been 0, so nothing was learnt. Of the last answers, "
                f"{logs['completions/clipped_ratio']:.0%} were cut. See max_completion_length."
            )
        if flat and step == min(_STEPS_TO_WARN, last) and self.world.leads:
            emit("note", text=f"{told}, so it teaches nothing.")

    def _validate(self) -> None:
        if not self._held_out:
            return
        loss, self._alignment.last = self._measure()
        if self.job.settings.trl.method != "grpo":
            self._require_finite(loss, self.standing.step)
            self.standing.validation_loss = loss
            if self._metrics:
                self._metrics.validation(self.standing.step, loss, {}, {})
        if has_ended(self.job, self.standing):
            for sample, row in zip(self._alignment.samples, self._sampled, strict=False):
                sample.after = self._answer(row)

    def _measure(self) -> tuple[float, dict[str, float]]:
        self._watchdog.expect("validating")
        torch.manual_seed(mix(0, self.world.rank))
        logs = self._trainer.evaluate()
        self._learner.go_on_training()
        scores = self._scores(logs, "eval_")
        if self._metrics:
            self._metrics.held_out(self.standing.step, scores)
        return logs["eval_loss"], scores

    @property
    def _sampled(self) -> list[Row]:
        different = {tuple(row["prompt_ids"]): row for row in self._held_out if row["prompt_ids"]}
        return [] if self.job.settings.trains_a_reward_model else list(different.values())[:_SAMPLES]

    def _answer(self, row: Row) -> str:
        self._watchdog.expect("validating")
        context, prompt = self.job.recipe.model.context, row["prompt_ids"]
        most = min(_SAMPLE_TOKENS, context - len(prompt), answer_tokens(self.job.settings.overrides, context))
        return self._learner.answer(prompt, most)

    def _follow_spike(self) -> bool:
        """GRPO's loss stays near 0, however well it goes."""
        return self.job.settings.trl.method != "grpo" and super()._follow_spike()

    def _peak_rate(self) -> float:
        """Generation and the reference model make an MFU meaningless."""
        return 0


def _shown(asked: str | list[Row]) -> str:
    last = asked if isinstance(asked, str) else asked[-1].get("content") or asked[-1].get("value")
    return str(last)[-_SAMPLE_CHARACTERS:]
