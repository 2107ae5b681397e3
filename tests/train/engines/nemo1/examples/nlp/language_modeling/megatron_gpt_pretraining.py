"""Stands in for NeMo 1's training script, which needs Apex and GPUs.

It reads its config with Hydra, and prints, saves, resumes and takes SIGTERM as NeMo's source does.
The config's `stand_in` section says how it is to go wrong.
"""

import os
import re
import shutil
import signal
import sys
import time
from pathlib import Path

import hydra
from omegaconf import OmegaConf

interrupted = []


def once(cfg, name, step):
    marker = Path(cfg.exp_manager.explicit_log_dir).with_name(name)
    if cfg.get("stand_in", {}).get(name) != step or marker.exists():
        return False
    marker.touch()
    return True


def save(cfg, step):
    folder = Path(cfg.exp_manager.explicit_log_dir, "checkpoints")
    samples = float(step * cfg.model.global_batch_size)
    new = folder / f"megatron_gpt--val_loss={9 - step / 10:.4f}-step={step}-consumed_samples={samples}-last"
    marker = new.with_name(f"{new.name}-unfinished")
    folder.mkdir(exist_ok=True)
    marker.touch()
    new.mkdir(exist_ok=True)
    (new / "weights").write_text("half")
    if once(cfg, "killed_saving", step):
        os.kill(os.getpid(), signal.SIGKILL)
    (new / "weights").write_text(f"whole at {step}")
    marker.unlink()
    for older in set(folder.glob("*-last")) - {new}:
        shutil.rmtree(older, ignore_errors=True)
    # A real run goes on for minutes before its next save.
    while new.exists() and step < cfg.trainer.max_steps and not interrupted:
        time.sleep(0.02)


def first_step(cfg):
    if not (path := cfg.exp_manager.resume_from_checkpoint):
        return 0
    step = int(float(re.findall(r"consumed_samples=(\d+\.\d+)", path)[0])) // cfg.model.global_batch_size
    assert Path(path, "weights").read_text() == f"whole at {step}"
    return step


def show(cfg, step):
    values = (
        f"reduced_train_loss={10 - step / 10:.3f}, global_step={step - 1.0}, train_step_timing in s=0.250"
    )
    sys.stdout.write(f"\rEpoch 0: :   2%|▏ | {step}/{cfg.trainer.max_steps} [00:01<00:02, v_num=0, {values}]")
    sys.stdout.flush()


@hydra.main(version_base=None)
def main(cfg):
    assert int(os.environ["WORLD_SIZE"]) == cfg.trainer.num_nodes * cfg.trainer.devices
    results = Path(cfg.exp_manager.explicit_log_dir)
    results.mkdir(parents=True, exist_ok=True)
    (results / f"rank-{os.environ['RANK']}-local-{os.environ['LOCAL_RANK']}").touch()
    while len(list(results.glob("rank-*"))) < int(os.environ["WORLD_SIZE"]):
        time.sleep(0.02)
    if os.environ["RANK"] != "0":
        return
    OmegaConf.save({"cfg": cfg.model}, results / "hparams.yaml")
    signal.signal(signal.SIGTERM, lambda *_: interrupted.append(True))
    for step in range(first_step(cfg) + 1, cfg.trainer.max_steps + 1):
        show(cfg, step)
        if once(cfg, "out_of_memory", step):
            sys.exit("\n[rank0]: torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB")
        if once(cfg, "waits_for_signal", step):
            while not interrupted:
                time.sleep(0.02)
        if once(cfg, "ends_quietly", step):
            return
        if interrupted or step % cfg.trainer.val_check_interval == 0 or step == cfg.trainer.max_steps:
            save(cfg, step)
        if interrupted:
            return


sys.argv += ["hydra.output_subdir=null", "hydra/job_logging=stdout", "hydra.run.dir=."]
main()
