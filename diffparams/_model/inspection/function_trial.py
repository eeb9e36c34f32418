"""Try a function on real tensors before it is traced, and compare the trace with that run."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from diffparams._model import trees
from diffparams._model.fingerprint import StateReader
from diffparams._model.inspection.effects import SideEffects
from diffparams._model.inspection.keys import kind_of
from diffparams._model.module_spec import ModuleSpec
from diffparams._model.trees import TreeSpec
from diffparams._ops import protection
from diffparams._ops.watch import Arguments, Keywords, TorchFunction, Watch
from diffparams._utils import call_context, numerics, objects
from diffparams._utils.cache import Cache
from diffparams._utils.call_context import CallContext
from diffparams._utils.fallbacks import Unsupported, raise_interruption
from diffparams._utils.random_state import RandomState
from diffparams._utils.recording import Recording

_RESHAPE_IN_PLACE = {"t_", "transpose_", "squeeze_", "unsqueeze_"}
_LEAST_EPSILON = (0.05 / 4) ** 3
"""With it, `close` allows 5%. Adam turns the rounding of a zero gradient into a whole step."""
_GRAD_PROPERTY = vars(Tensor.__base__)["grad"]
_DATA_PROPERTY = vars(Tensor.__base__)["data"]
_GRAD_ACCESS = {
    Tensor.backward,
    torch.autograd.backward,
    _GRAD_PROPERTY.__get__,
    _GRAD_PROPERTY.__set__,
    _DATA_PROPERTY.__set__,
}


def refuse_grad_access(func: TorchFunction) -> None:
    """Raise `Unsupported` if `func` uses `.grad` or replaces `.data`, which a graph cannot do."""
    if func in _GRAD_ACCESS:
        raise Unsupported("it uses backward() or .grad; keep those outside compiled code.")


_confirmed: Cache[bool] = Cache(maxsize=4096)


class FunctionTrial:
    """The trial of `fn(*tree_spec.fill(tensors))`. Call `run`, trace in `tracing`, and `confirm`.

    The run on real tensors inspects every loss inside the function, and fills the user's caches
    with real tensors where a trace would leave fake ones.

    Args:
        roots: The function, and the objects and ModuleSpecs among its arguments.

    Attributes:
        reader: What the function reads. It is ready for fingerprints once `settle` has been called.
    """

    def __init__(
        self,
        fn: Callable[..., object],
        tensors: Sequence[Tensor],
        tree_spec: TreeSpec,
        roots: Sequence[object],
    ) -> None:
        self.reader = StateReader()
        self._fn = fn
        self._tensors = tensors
        self._tree_spec = tree_spec
        self._roots = roots
        self._devices = {tensor.device for tensor in tensors}
        self._expected: list[Tensor] | None = None

    def run(self, name: str) -> None:
        """Run the function on its real arguments. Errors call it `name`.

        If it can be compiled, what it has written to Python objects stays, as after a first call.

        Raises:
            Unsupported: If it must run uncompiled. Everything is then as it was before.
            RuntimeError: If it has taken an item from an iterator, which cannot be put back.
        """
        effects = self._side_effects()
        try:
            self._expected = self._run_once(effects)
            _check_no_iterator(effects, name)
            _check_randomness(effects)
            effects.undo_draws()
            effects.undo_writes()
            if self._expected is not None and effects.replaced_values():
                self._check_second_run(self._expected)
        except BaseException:
            # There will be no trace, so this run must tell on what the verdict depends. A trace
            # is the better guide, as it runs no kernels, which may be written in Python.
            self._note_code(effects)
            effects.undo()
            raise

    @contextlib.contextmanager
    def tracing(self) -> Iterator[Recording]:
        """Enclose the trace, and take its fake tensors back out of the user's objects.

        Yields:
            A recording to turn on around the function and its backward pass, but not the tracer.
        """
        effects = self._side_effects()
        try:
            yield effects.recording
        finally:
            self._note_code(effects)
            effects.undo()

    def settle(self) -> None:
        """Have `reader` watch all that the runs so far could read."""
        self.reader.settle(self._roots)

    def confirm(self, traced_results: Callable[[], Sequence[Tensor] | None]) -> None:
        """Raise `Unsupported` if the trace, which `traced_results` runs, gives other results.

        That waits for the device, so it is done once for a function, and not again for new shapes.
        """
        expected = self._expected
        self._expected = None
        kinds = [hash(root) if type(root) is ModuleSpec else kind_of(root) for root in self._roots]
        key = (torch.is_grad_enabled(), *kinds)
        if expected is None or _confirmed.get(key):
            return
        random_state = RandomState.capture(self._devices)
        try:
            actual = traced_results()
            # A trace may draw its numbers in another order.
            is_random = random_state.has_moved()
        except (torch.OutOfMemoryError, MemoryError):
            return
        except Exception as error:
            raise_interruption(error)
            raise Unsupported(error) from error
        finally:
            random_state.restore()
        # A factored pass may give its terms in another form.
        if actual is None or is_random or not _have_same_shapes(actual, expected):
            return
        if not _are_close(actual, expected):
            raise Unsupported("on first use, its trace gave other results.")
        _confirmed[key] = True

    def _side_effects(self) -> SideEffects:
        return SideEffects([*self._roots, tuple(self._tensors)], self._devices)

    def _note_code(self, effects: SideEffects) -> None:
        self.reader.recording.ran |= effects.recording.ran
        self.reader.recording.variables |= effects.recording.variables

    def _run_once(self, effects: SideEffects) -> list[Tensor] | None:
        """Return the results, or None if the run lacks memory, which compiled code may not."""
        with CallContext(differentiable=True) as context:
            earlier_reasons = set(context.notes)
            context.memo[call_context.TRYING] = True
            try:
                with effects.watching(), self._protecting_tensors():
                    result = self._fn(*self._tree_spec.fill(self._tensors))
            except (torch.OutOfMemoryError, MemoryError):
                return None
            except Exception as error:
                # If the fault is the user's, the uncompiled run raises it again.
                raise_interruption(error)
                raise Unsupported(error) from error
            finally:
                del context.memo[call_context.TRYING]
            new_reasons = [reason for reason in context.notes if reason not in earlier_reasons]
        if new_reasons:
            raise Unsupported(new_reasons[0])
        tensors, _ = trees.split(result)
        return [tensor.detach() for tensor in tensors]

    @contextlib.contextmanager
    def _protecting_tensors(self) -> Iterator[None]:
        """Refuse the changes to tensors that cannot be undone, and remove new hooks at the end."""
        with contextlib.ExitStack() as hooks:

            def note_hook(func: TorchFunction, _: Arguments, __: Keywords, result: object) -> None:
                if isinstance(result, RemovableHandle):
                    hooks.enter_context(result)

            with Watch(before=self._refuse_lasting_change, after=note_hook):
                yield

    def _refuse_lasting_change(
        self, func: TorchFunction, args: Arguments, kwargs: Keywords
    ) -> None:
        """Stop a change of any tensor's gradient, or of an argument's shape."""
        refuse_grad_access(func)
        if getattr(func, "__name__", "") not in _RESHAPE_IN_PLACE:
            return
        for target in protection.targets(func, args, kwargs):
            if any(target is tensor for tensor in self._tensors):
                raise RuntimeError("it writes in place to an argument or a captured tensor.")

    def _check_second_run(self, first_results: list[Tensor]) -> None:
        """Raise if the function reads what it writes. A log or a filled cache does no harm."""
        effects = self._side_effects()
        try:
            results = self._run_once(effects)
            advances = any(_is_state(value, effects) for value in effects.replaced_values())
        finally:
            effects.undo()
        if results is not None and not advances:
            advances = not _are_repeated(results, first_results)
        if advances:
            self.reader.ignores_values = True
            raise Unsupported(
                "it advances a counter or other state each time it runs, which compiled code "
                "would not do. Pass what changes in as a tensor."
            )


def _is_state(replaced: object, effects: SideEffects) -> bool:
    """Return whether a value that a run has replaced may have been that run's input."""
    if isinstance(replaced, Tensor):
        return id(replaced) in effects.read_tensors
    return objects.is_atom(replaced)


def _check_no_iterator(effects: SideEffects, name: str) -> None:
    if effects.advances_an_iterator():
        raise RuntimeError(
            f"{name} does something else each time it runs: it advances an iterator. Compiled code "
            "would repeat the first run. Pass what changes in as a tensor."
        )


def _check_randomness(effects: SideEffects) -> None:
    randomness = effects.randomness()
    if randomness.seeds:
        raise Unsupported("it sets the state of torch's generator, which a graph cannot do.")
    if randomness.draws_elsewhere:
        raise Unsupported("it draws from a generator that is not torch's default one.")


def _have_same_shapes(actual: Sequence[Tensor], expected: Sequence[Tensor]) -> bool:
    return [tensor.shape for tensor in actual] == [tensor.shape for tensor in expected]


def _are_repeated(actual: Sequence[Tensor], expected: Sequence[Tensor]) -> bool:
    if not _have_same_shapes(actual, expected):
        return False
    for new, old in zip(actual, expected, strict=True):
        if not numerics.close(new.to_dense(), old.to_dense(), same_kernels=True):
            return False
    return True


def _are_close(actual: Sequence[Tensor], expected: Sequence[Tensor]) -> bool:
    """Compare all floating results as one vector, of which only the norms are formed."""
    error = 0.0
    size = 0.0
    eps = _LEAST_EPSILON
    for new, old in zip(actual, expected, strict=True):
        if numerics.is_differentiable(old):
            wide = numerics.widen(old)
            error = math.hypot(error, float(torch.linalg.vector_norm(new.detach() - wide)))
            size = math.hypot(size, float(torch.linalg.vector_norm(wide)))
            eps = max(eps, numerics.epsilon(old))
    if not math.isfinite(size):
        return True
    sizes = torch.tensor([size + error, size], dtype=torch.float64, device="cpu")
    return bool(numerics.close(sizes[0], sizes[1], same_kernels=False, scale=1, eps=eps))
