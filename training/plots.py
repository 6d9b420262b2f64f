"""Figures, through matplotlib; and the one that every run draws, of its loss."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from errors import UserError, need
from formats.run_files import Metrics, read_metrics
from support.files import check_writable


def check(path: Path) -> None:
    """Fail now, not after the work."""
    need("matplotlib", "plot")
    if path.suffix.lower() not in (".png", ".svg", ".pdf", ".jpg"):
        raise UserError(f"{path} should end in .png, .svg, .pdf or .jpg")
    check_writable(path)


def panels(n: int, width: float = 7, height: float = 4) -> list[Any]:
    figure = need("matplotlib.figure", "plot").Figure((width, height * n), layout="constrained")
    return list(figure.subplots(n, squeeze=False)[:, 0])


def save(axes: Any, path: Path) -> None:
    axes.figure.savefig(path, dpi=110)


def draw_log(axes: Any, logged: Sequence[Metrics], name: str, x: str = "step") -> None:
    def points(key: str) -> np.ndarray:
        found = [(m[x], m[key]) for m in logged if m.get(key) is not None]
        return np.array(found).reshape(-1, 2).T

    [line] = axes.plot(*points("loss"), alpha=0.35, label=f"{name}, training")
    axes.plot(*points("val_loss"), marker="o", color=line.get_color(), label=f"{name}, validation")
    axes.set(xlabel=x, ylabel="loss")
    axes.grid(alpha=0.3)
    axes.legend()


def draw_run(run: Path, path: Path) -> None:
    [axes] = panels(1)
    draw_log(axes, read_metrics(run), "loss")
    save(axes, path)
