"""Where the states of a loop wait for its backward pass."""

from __future__ import annotations

import os
import shutil
import tempfile
import weakref
from pathlib import Path

import torch
from torch import Tensor

from diffparams._torch import functorch

Place = str | os.PathLike[str] | None
"""A folder, "cpu" for host memory, or None for the device that the states are on."""


def check_place(place: object) -> None:
    """Raise unless the user's `store` is a `Place`."""
    if not (place is None or isinstance(place, (str, os.PathLike))):
        raise TypeError(f"store must be 'cpu' or the path of a folder, not {place!r}.")
    if isinstance(place, str) and place.partition(":")[0] in ("", "cuda", "mps", "xpu"):
        raise ValueError(
            f"store must be 'cpu' or the path of a folder, not {place!r}. Without store=, the "
            "states stay on their device."
        )


def new_store(place: Place) -> Store:
    """Return an empty store at `place`."""
    if place is None:
        return Store()
    if place == "cpu":
        return _HostStore()
    return _FolderStore(Path(place))


class Store:
    """Keeps states on their device, by the number of the step that starts from each."""

    def __init__(self) -> None:
        self._devices: dict[int, list[torch.device]] = {}
        self._in_memory: dict[int, list[Tensor]] = {}

    def __contains__(self, time: int) -> bool:
        return time in self._devices

    def put(self, time: int, state: list[Tensor]) -> None:
        """Store the state before step `time`."""
        self._write(time, state)
        self._devices[time] = [tensor.device for tensor in state]

    def get(self, time: int) -> list[Tensor]:
        """Return a new list of the tensors that were stored, on the devices that they came from."""
        pairs = zip(self._read(time), self._devices[time], strict=True)
        return [tensor.to(device) for tensor, device in pairs]

    def drop(self, time: int) -> None:
        """Forget one state."""
        del self._devices[time]
        self._in_memory.pop(time, None)

    def clear(self) -> None:
        """Forget all states. The store can be filled again."""
        self._devices.clear()
        self._in_memory.clear()

    def _write(self, time: int, state: list[Tensor]) -> None:
        self._in_memory[time] = list(state)

    def _read(self, time: int) -> list[Tensor]:
        return self._in_memory[time]


class _HostStore(Store):
    def _write(self, time: int, state: list[Tensor]) -> None:
        self._in_memory[time] = _to_host(state)


class _FolderStore(Store):
    """Writes a file for each state. It makes a directory for them, so runs can share the folder."""

    def __init__(self, folder: Path) -> None:
        super().__init__()
        self._folder = folder.absolute()
        self._make_directory()

    def drop(self, time: int) -> None:
        super().drop(time)
        self._path(time).unlink(missing_ok=True)

    def clear(self) -> None:
        super().clear()
        self._remove_directory()

    def _make_directory(self) -> None:
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            self._directory = Path(tempfile.mkdtemp(prefix="diffparams-", dir=self._folder))
        except OSError as error:
            raise _write_error(self._folder, error) from error
        self._remove_directory = weakref.finalize(self, _remove, self._directory, os.getpid())

    def _path(self, time: int) -> Path:
        return self._directory / f"state-{time}.pt"

    def _write(self, time: int, state: list[Tensor]) -> None:
        if not self._remove_directory.alive:
            self._make_directory()
        path = self._path(time)
        tensors = _to_host(state)
        try:
            with path.open("wb") as file:
                functorch.on_plain(lambda: torch.save(tensors, file))
        except (OSError, RuntimeError) as error:
            raise _write_error(path, error) from error

    def _read(self, time: int) -> list[Tensor]:
        path = self._path(time)
        advice = "Its files must stay as they are until backward() has ended. Run the loop again."
        try:
            return functorch.on_plain(lambda: torch.load(path, weights_only=True, mmap=False))
        except MemoryError:
            raise
        except FileNotFoundError as error:
            message = f"Checkpoint's stored state {path} is missing. {advice}"
            raise FileNotFoundError(message) from error
        # What a damaged file raises depends on where it is damaged.
        except Exception as error:
            raise OSError(
                f"Checkpoint's stored state {path} is cut short, damaged or unreadable. {advice}"
            ) from error


def _remove(directory: Path, owner_pid: int) -> None:
    # A forked process, such as a DataLoader's worker, has a copy of the finaliser.
    if os.getpid() == owner_pid:
        shutil.rmtree(directory, ignore_errors=True)


def _write_error(path: Path, error: BaseException) -> OSError:
    cause = error
    if not isinstance(error, OSError) and error.__context__ is not None:
        # `torch.save` hides the file's error behind one about closing the archive.
        cause = error.__context__
    reason = getattr(cause, "strerror", None) or cause
    message = (
        f"Checkpoint cannot write to {path}: {reason}. Pass as store= a folder that is writable "
        "and has room, or keep fewer states with slots=."
    )
    if isinstance(cause, OSError) and cause.errno:
        return OSError(cause.errno, message)
    return OSError(message)


def _to_host(state: list[Tensor]) -> list[Tensor]:
    if any(functorch.is_batched(tensor) for tensor in state):
        raise RuntimeError(
            "Checkpoint(store=) cannot take a state out of torch.func.vmap. Leave store= out, or "
            "loop over the runs."
        )

    def move(*tensors: Tensor) -> list[Tensor]:
        moved = []
        for tensor in tensors:
            if not tensor.is_meta:
                # A copy that does not wait goes to pinned memory, which torch rounds up to a power
                # of two and never gives back.
                tensor = tensor.cpu()
            moved.append(tensor)
        return moved

    return functorch.on_plain(move, *state)
