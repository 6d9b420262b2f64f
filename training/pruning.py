"""Delete the checkpoints, and the optimizer states, that a run no longer needs."""

from pathlib import Path

import checkpoint
from formats.run_files import checkpoints
from support import files


def prune(run: Path, keep: int, is_finished: bool) -> None:
    """Keep the best and the `keep` newest; with 0, all. Until the run is finished, the two newest
    stay whole, so that one damaged file cannot lose it."""
    n_resumable = 1 if is_finished else 2
    best = checkpoint.best_first(run)[0]
    for age, folder in enumerate(reversed(checkpoints(run).values())):
        if age < n_resumable or checkpoint.peek(folder, "keeps_state"):
            continue
        if keep and age >= keep and folder != best:
            files.delete(folder)
        else:
            (folder / checkpoint.RESUME).unlink(missing_ok=True)
