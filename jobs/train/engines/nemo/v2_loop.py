"""NeMo 2's own training loop, with our data, and our session between its steps."""

from pathlib import Path
from typing import Any, cast

import fiddle
from lightning.pytorch import Callback, LightningDataModule
from nemo.collections.llm.gpt.model.base import HAVE_TE
from nemo.lightning._strategy_lib import init_model_parallel
from nemo.lightning.callback_group import CallbackGroup
from nemo.lightning.ckpt_utils import CONTEXT_PATH, WEIGHTS_PATH
from nemo.lightning.data import WrappedDataLoader
from nemo.lightning.io.pl import TrainerContext
from nemo.lightning.megatron_init import _set_random_seed
from nemo.lightning.pytorch.plugins import MegatronDataSampler

from jobs.contract.engines import Nemo2Job
from jobs.train.checkpoints.saving import Written
from jobs.train.engines.megatron.bridge import Bridge
from jobs.train.engines.nemo.v2_recipe import make_recipe, make_tokenizer

# This settles whether telemetry is on, so it must happen on import, while RANK is hidden.
CallbackGroup.get_instance()


def train(bridge: Bridge) -> None:
    bridge.fit_to(HAVE_TE)
    pretrain = fiddle.build(make_recipe(cast(Nemo2Job, bridge.job)))
    trainer = pretrain.keywords["trainer"]
    # Added after the build, so that a checkpoint's context names none of our code.
    trainer.callbacks.append(_LightningHooks(bridge, trainer))
    if bridge.start:
        trainer.ckpt_path = Path(bridge.start, WEIGHTS_PATH)
    pretrain(data=_Data(bridge))


class _Data(LightningDataModule):
    def __init__(self, bridge: Bridge) -> None:
        super().__init__()
        recipe = bridge.job.recipe
        self.seq_length = recipe.model.context
        self.micro_batch_size, self.global_batch_size = recipe.micro_batch_size, recipe.global_batch_size
        self.tokenizer = make_tokenizer(cast(Nemo2Job, bridge.job))
        self.data_sampler = MegatronDataSampler(
            self.seq_length, self.micro_batch_size, self.global_batch_size, output_log=False
        )
        self._samples, self._pinned = bridge.samples(masked=not HAVE_TE), bridge.job.gpus

    def train_dataloader(self) -> Any:
        return WrappedDataLoader(dataset=self._samples, num_workers=2, pin_memory=self._pinned)


class _LightningHooks(Callback):
    def __init__(self, bridge: Bridge, trainer: Any) -> None:
        self._bridge, self._trainer = bridge, trainer

    def setup(self, trainer: Any, module: Any, stage: str) -> None:
        # The strategy leaves this out when it finds that the processes have met already.
        init_model_parallel(module)
        # It has just seeded with a number of its own, and takes no 0.
        _set_random_seed(self._bridge.job.settings.seed or 2**31)

    def on_train_start(self, trainer: Any, module: Any) -> None:
        self._bridge.begin(trainer.global_step, list(trainer.strategy.megatron_parallel), self)

    def on_train_batch_start(self, trainer: Any, module: Any, batch: Any, index: int) -> None:
        self._bridge.before_step(trainer.optimizers[0].param_groups)

    def on_train_batch_end(self, trainer: Any, module: Any, outputs: Any, batch: Any, index: int) -> None:
        trainer.should_stop = self._bridge.after_step(
            outputs["loss"], trainer.callback_metrics.get("grad_norm")
        )

    def write(self, folder: Path, written: Written) -> None:
        trainer = self._trainer
        in_background = trainer.strategy.async_save
        trainer.save_checkpoint(
            f"{folder}.ckpt", storage_options={"finalize_fn": written} if in_background else None
        )
        if trainer.is_global_zero:
            TrainerContext.from_trainer(trainer).io_dump(folder / CONTEXT_PATH, yaml_attrs=["model"])
        if not in_background:
            written()

    def flush(self) -> None:
        if self._trainer.strategy.async_save:
            self._trainer.strategy.checkpoint_io.maybe_finalize_save_checkpoint(blocking=True)
