"""An evaluation's results in TensorBoard. Losing them there is no failure."""

from jobs.contract.events import emit
from jobs.contract.model import Evaluation, TensorBoardTarget


def log_to_tensorboard(evaluation: Evaluation, tensorboard: TensorBoardTarget | None) -> Evaluation:
    try:
        if tensorboard and evaluation.results:
            from torch.utils.tensorboard import SummaryWriter

            with SummaryWriter(tensorboard.folder) as writer:
                for name, value in evaluation.results.items():
                    writer.add_scalar(f"evaluation/{name}", value, tensorboard.step)
    except Exception as error:
        emit("note", text=f"The results aren't in TensorBoard: {type(error).__name__}: {error}")
    return evaluation
