"""An array that stays in its file, and is read a slice at a time.

A memory map would do, but for its failures: it holds a file descriptor for each of perhaps a
thousand shards, shows a rewritten file's new content, and answers a truncated one with SIGBUS.
"""

from __future__ import annotations

import math
import os
from collections.abc import Iterator
from dataclasses import dataclass, replace
from io import BufferedReader
from pathlib import Path
from typing import Any

import numpy as np

from errors import UserError

Stamp = tuple[int, int, int]  # a file's number, its size, and when it was last written
_MAX_OPEN = 64  # macOS allows a process 256 files
_open_files: dict[tuple[Path, Stamp], BufferedReader] = {}  # the latest used is last


@dataclass(frozen=True)
class FileArray:
    path: Path
    stamp: Stamp
    dtype: np.dtype
    shape: tuple[int, ...]
    offset: int  # in bytes

    @staticmethod
    def open(path: Path, dtype: Any, shape: tuple[int, ...], offset: int = 0) -> Any:
        """It passes for a numpy array wherever that is only sliced, or given to numpy."""
        array = FileArray(path.absolute(), _stamp(path.stat()), np.dtype(dtype), shape, offset)
        if math.prod(shape):
            array._file()  # while it is open, it can be read even if it is deleted
        return array

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, part: slice) -> FileArray:
        start, stop, _ = part.indices(len(self))
        offset = self.offset + start * math.prod(self.shape[1:]) * self.dtype.itemsize
        return replace(self, shape=(max(0, stop - start), *self.shape[1:]), offset=offset)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        values = np.empty(self.shape, self.dtype)
        if not values.size:
            return values
        file = self._file()
        file.seek(self.offset)
        file.readinto(values.data)
        if _stamp(os.fstat(file.fileno())) != self.stamp:
            raise UserError(
                f"{self.path} has changed while it was in use; "
                "with the content that it had, a run resumes from its last checkpoint"
            )
        return values

    def pieces(self, size: int = 2**22) -> Iterator[np.ndarray]:
        return (np.asarray(self[start : start + size]) for start in range(0, len(self), size))

    def _file(self) -> BufferedReader:
        key = self.path, self.stamp
        _open_files[key] = file = _open_files.pop(key, None) or self.path.open("rb")
        if len(_open_files) > _MAX_OPEN:
            _open_files.pop(next(iter(_open_files))).close()
        return file


def _stamp(status: os.stat_result) -> Stamp:
    return status.st_ino, status.st_size, status.st_mtime_ns
