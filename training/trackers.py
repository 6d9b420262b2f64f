"""Send what goes into metrics.jsonl to TensorBoard or Weights & Biases as well."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from errors import UserError, need, summary
from formats.run_files import run_name


@contextmanager
def open_tracker(
    described: dict[str, Any], step: int
) -> Iterator[Callable[[dict[str, Any]], None]]:
    """A function that takes each step's metrics, for the run of this run.json, from `step` on."""
    settings, id = described["settings"], described["id"]
    folder = Path(settings["out"]).absolute()
    if settings["track"] == "tensorboard":
        library = need("torch.utils.tensorboard", "tensorboard")
        with library.SummaryWriter(folder / "tensorboard", purge_step=step) as writer:

            def write(metrics: dict[str, Any]) -> None:
                for name, value in _numbers(metrics).items():
                    writer.add_scalar(name, value, metrics["step"])

            yield write
    else:
        wandb, name = need("wandb", "wandb"), run_name(folder)
        try:
            run = wandb.init(project="flatgpt", name=name, id=id, resume="allow", dir=folder)
        except wandb.Error as error:
            raise UserError(f"--track wandb: {summary(error)}") from error
        try:  # `with run` would print a traceback for Ctrl-C
            run.config.update(settings, allow_val_change=True)
            run.define_metric("*", step_metric="step")
            yield lambda metrics: run.log(_numbers(metrics))
        finally:
            run.finish()


def _numbers(metrics: dict[str, Any]) -> dict[str, float]:
    return {name: value for name, value in metrics.items() if isinstance(value, int | float)}
