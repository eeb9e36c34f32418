"""A progress bar that costs nothing unless it is shown."""

from __future__ import annotations

from typing import Self

from tqdm import tqdm


class ProgressBar:
    """A context manager around a `tqdm` bar, or around nothing if it is not `shown`.

    Even a disabled `tqdm` makes a lock, which fixes the start method of `multiprocessing`.
    """

    def __init__(self, total: int | None, description: str, *, shown: bool) -> None:
        self._bar = tqdm(total=total, desc=description) if shown else None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._bar is not None:
            self._bar.close()

    def update(self, count: int = 1) -> None:
        """Note that `count` more items are done."""
        if self._bar is not None:
            self._bar.update(count)
