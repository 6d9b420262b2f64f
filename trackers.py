"""Send the rows of metrics.jsonl to TensorBoard or Weights & Biases as well."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from config import Settings
from errors import UserError, need, summary
from files import digest
from flags import flag_values


@contextmanager
def open_tracker(settings: Settings, step: int) -> Iterator[Callable[[dict[str, Any]], None]]:
    """A function that takes each row, for a run that starts or resumes at `step`."""
    folder = Path(settings.out).absolute()
    if settings.track == "tensorboard":
        library = need("torch.utils.tensorboard", "tensorboard")
        with library.SummaryWriter(folder / "tensorboard", purge_step=step) as writer:

            def write(row: dict[str, Any]) -> None:
                for name, value in _numbers(row).items():
                    writer.add_scalar(name, value, row["step"])

            yield write
    elif settings.track == "wandb":
        wandb = need("wandb", "wandb")
        try:
            run = wandb.init(
                project="flatgpt",
                name=folder.name,
                id=digest(str(folder)),
                resume="allow",
                dir=folder,
            )
        except wandb.Error as error:
            raise UserError(f"--track wandb: {summary(error)}") from error
        with run:
            run.config.update(flag_values(settings), allow_val_change=True)
            run.define_metric("*", step_metric="step")
            yield lambda row: run.log(_numbers(row))
    else:
        yield lambda row: None


def _numbers(row: dict[str, Any]) -> dict[str, float]:
    return {name: value for name, value in row.items() if isinstance(value, int | float)}
