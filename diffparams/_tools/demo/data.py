"""Handwritten digits, as a training set and a held-out set."""

from __future__ import annotations

import zipfile
import zlib
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

CLASSES = 10
FEWEST_IMAGES = 800
"""Enough for 25 workers with 32 images each."""


class Images(NamedTuple):
    """`x` has the pixels, from 0 to 1, along its last axis; `y` has the labels."""

    x: Tensor
    y: Tensor

    def pick(self, indices: Tensor) -> Images:
        return Images(self.x[indices], self.y[indices])

    def to(self, device: torch.device) -> Images:
        return Images(self.x.to(device), self.y.to(device))


def digits() -> tuple[Images, Images]:
    """Return the two halves of the 8x8 digits that come with scikit-learn."""
    try:
        from sklearn.datasets import load_digits
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            "the default data comes with scikit-learn, which is not installed. "
            "Install it, or the extra diffparams[demo], or pass --data DIR for MNIST."
        ) from error
    x, y = load_digits(return_X_y=True)
    half = len(x) // 2
    return _images(x[:half], y[:half], white=16), _images(x[half:], y[half:], white=16)


def mnist(folder: Path) -> tuple[Images, Images]:
    """Read the training and test sets in `folder/mnist.npz`."""
    path = folder / "mnist.npz"
    if not folder.is_dir():
        raise NotADirectoryError(f"--data must be the folder of mnist.npz; {folder} is no folder.")
    if not path.is_file():
        raise FileNotFoundError(f"there is no mnist.npz in {folder}.")
    names = ("x_train", "y_train", "x_test", "y_test")
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
            x_train, y_train, x_test, y_test = (np.asarray(archive[name]) for name in names)
    except (zipfile.BadZipFile, zlib.error, EOFError, KeyError, ValueError) as error:
        raise ValueError(
            f"{path} must be a NumPy archive of the arrays {', '.join(names)}: {error}"
        ) from error
    _check(x_train, y_train, "train", path)
    _check(x_test, y_test, "test", path)
    return _images(x_train, y_train, white=255), _images(x_test, y_test, white=255)


def _check(x: np.ndarray, y: np.ndarray, part: str, path: Path) -> None:
    if x.dtype != np.uint8 or x.shape[1:] != (28, 28) or len(x) < FEWEST_IMAGES:
        raise ValueError(
            f"x_{part} in {path} must be uint8 with shape (n, 28, 28) and n >= {FEWEST_IMAGES}, "
            f"but is {x.dtype} with shape {x.shape}."
        )
    if y.shape != (len(x),) or y.dtype.kind not in "iu" or y.min() < 0 or y.max() >= CLASSES:
        raise ValueError(f"y_{part} in {path} must hold one integer from 0 to 9 for each image.")


def _images(x: np.ndarray, y: np.ndarray, *, white: int) -> Images:
    pixels = torch.from_numpy(x.astype(np.float32)).flatten(1).div_(white)
    return Images(pixels, torch.from_numpy(y.astype(np.int64)))
