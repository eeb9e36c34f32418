"""`KFAC`: natural-gradient descent with a Kronecker-factored Fisher matrix."""

from __future__ import annotations

import math
import numbers
import warnings
import weakref
from collections.abc import Callable, Iterable
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn

from diffparams._curvature import blocks, likelihoods, pooling, stall, stored
from diffparams._curvature.blocks import Block, Layout
from diffparams._curvature.collector import Collector
from diffparams._curvature.pooling import Factors
from diffparams._map.distributed.collectives import ProcessGroup, Ranks
from diffparams._map.distributed.joint import Joint, joint_if_any
from diffparams._model.batches import checks
from diffparams._model.taps import calls
from diffparams._torch import engine

_Groups = dict[Tensor, dict[str, Any]]


class _Setting(NamedTuple):
    module: nn.Module
    fisher: str
    likelihood: str | Callable[[Any], Tensor]
    largest: int


class KFAC(torch.optim.Optimizer):
    """K-FAC for every use of a weight in a linear map, a convolution or an embedding.

    It watches the module's calls, so the training loop is the usual one. The loss must be a mean
    over the module's predictions. All other parameters take the step of `torch.optim.SGD`.

    A weight's direction is `G^-1 grad A^-1`, where `A` and `G` are the damped second moments of its
    inputs and of its outputs' gradients (Martens and Grosse 2015, arXiv 1503.05671).

    Args:
        module: The module that the loop calls.
        lr: The learning rate.
        damping: What is added to the Fisher matrix, shared out between its two factors.
        decay: The weight of the past in the running factors.
        momentum: As for SGD, on the preconditioned gradient.
        update_every: How many steps the inverses are kept for.
        weight_decay: Adds this multiple of the weights to the gradient.
        max_kl: Scales the step down until `lr^2 * gradient . direction` is at most this; or None.
        fisher: `"empirical"` uses the loss's own gradients. `"sampled"` draws targets from the
            predictions, for one more backward pass.
        likelihood: For the sampled Fisher, `"categorical"`, `"bernoulli"` or `"gaussian"`; or a
            function from the module's output to the summed loss on targets that it draws.
        params: Parameters or groups, as for any optimiser; by default all of the module's. A group
            may set the options from `lr` to `max_kl`.
        max_factor_size: A factor of a higher order is kept diagonal.
        group: A `torch.distributed` process group, each rank of which runs its own batch. `step`
            then takes the step of all batches in one, so the module needs no wrapper.

    Example:
        >>> net = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 3))
        >>> x, y = torch.randn(32, 4), torch.randint(3, (32,))
        >>> optimizer = dp.KFAC(net, lr=0.1)
        >>> for _ in range(50):
        ...     optimizer.zero_grad()
        ...     F.cross_entropy(net(x), y).backward()
        ...     optimizer.step()
        >>> F.cross_entropy(net(x), y) < 0.1
        tensor(True)
    """

    _group: ProcessGroup | None = None

    def __init__(
        self,
        module: nn.Module,
        lr: float,
        *,
        damping: float = 1e-2,
        decay: float = 0.95,
        momentum: float = 0.9,
        update_every: int = 10,
        weight_decay: float = 0.0,
        max_kl: float | None = 1e-3,
        fisher: Literal["empirical", "sampled"] = "empirical",
        likelihood: likelihoods.Likelihood = "categorical",
        params: Iterable[Any] | None = None,
        max_factor_size: int = 4096,
        group: ProcessGroup | None = None,
    ) -> None:
        self._group = group
        self._setting = _Setting(module, fisher, likelihood, max_factor_size)
        self._blocks: dict[Layout, Block] = {}
        self._named: dict[str, Tensor] = {}
        options = {"lr": lr, "damping": damping, "decay": decay, "momentum": momentum}
        more = {"update_every": update_every, "weight_decay": weight_decay, "max_kl": max_kl}
        with joint_if_any(group, "KFAC()", module) as meeting:
            _check_setting(module, fisher, likelihood, group)
            checks.check_count(max_factor_size, "max_factor_size", least=0)
            super().__init__(module.parameters() if params is None else params, options | more)
            if meeting is not None:
                meeting.meet()
        self._watch(int(torch.randint(2**62, (), device="cpu")) if fisher == "sampled" else 0)

    def _watch(self, seed: int) -> None:
        module, fisher, likelihood, largest = self._setting
        self._collector = Collector(module, likelihood if fisher == "sampled" else None, largest)
        self._collector.parameters, self._collector.seed = self._named, seed
        if self._group is not None:
            self._collector.stream = Ranks(self._group, "KFAC()", None).index
        self._collector.adopt(self._blocks)
        self._close = weakref.finalize(self, calls.undo_all, self._collector.undo)
        self._warned = False
        self._stall: stall.Stall | None = stall.Stall()

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        _check_options(self.defaults | param_group)
        super().add_param_group(param_group)
        added = set(self.param_groups[-1]["params"])
        self._named.update((n, p) for n, p in self._setting.module.named_parameters() if p in added)

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Discard the gradients, and the statistics of the batches that gave them."""
        super().zero_grad(set_to_none)
        self._collector.clear()

    def close(self) -> None:
        """Stop watching the module. That also happens when the optimiser is deleted."""
        self._close()

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Take one step; or raise, and change nothing, if anything in it is not finite.

        Returns:
            What `closure` returns, or None.
        """
        loss = None
        with joint_if_any(self._group, "KFAC.step()", self._setting.module) as meeting:
            if closure is not None:
                with torch.enable_grad():
                    loss = closure()
            try:
                with torch.no_grad(), engine.without_autocast():
                    self._step(*(self._own_batch() if meeting is None else self._pooled(meeting)))
            finally:
                self._collector.clear()
                if meeting is not None:
                    # A block that another rank has found first is then this rank's too.
                    self._collector.adopt(self._blocks)
        return loss

    def _own_batch(self) -> tuple[dict[Tensor, Tensor], Factors]:
        params = (p for group in self.param_groups for p in group["params"])
        sampled = self._setting.fisher == "sampled"
        factors = {key: own.factors(sampled) for key, own in self._collector.moments.items()}
        return {p: p.grad.to_dense() for p in params if p.grad is not None}, factors

    def _pooled(self, meeting: Joint) -> tuple[dict[Tensor, Tensor], Factors]:
        _, fisher, likelihood, largest = self._setting
        params = [p for group in self.param_groups for p in group["params"]]
        names = {p: name for name, p in self._named.items()}
        meeting.agree(
            fisher=fisher,
            likelihood=likelihood,
            max_factor_size=largest,
            param_groups=[group | {"params": len(group["params"])} for group in self.param_groups],
            weights={names.get(p, index): p for index, p in enumerate(params)},
            state=[self.state.get(p) or None for p in params],
            blocks=[(*map(blocks.diagonal, b.factors), b.age) for b in self._blocks.values()],
        )
        setting = list(self._blocks), fisher == "sampled", largest
        grads, factors, seed = pooling.pooled(meeting, self._collector, params, *setting)
        # Every rank then has the same state, and can resume from any rank's.
        self._collector.seed = seed
        return grads, factors

    def _step(self, given: dict[Tensor, Tensor], factors: Factors) -> None:
        groups = {p: g for g in self.param_groups for p in g["params"] if p in given}
        grads = {p: _decayed(given[p], p, group["weight_decay"]) for p, group in groups.items()}
        current = self._current_blocks(groups, factors)
        directions = self._directions(current, grads, groups)
        buffers, values = {}, {}
        for param, group in groups.items():
            direction = directions[param]
            if group["momentum"]:
                last = self.state.get(param, {}).get("momentum_buffer")
                direction = (
                    direction.clone() if last is None else last * group["momentum"] + direction
                )
                buffers[param] = direction
            values[param] = param - group["lr"] * direction
        self._check_finite(values, current, given)
        self._warn_if_blind(groups, current)
        self._warn_if_stalled(groups, current, grads)
        for param, value in values.items():
            param.copy_(value)
        for param, buffer in buffers.items():
            self.state[param]["momentum_buffer"] = buffer
        self._blocks |= current

    def _current_blocks(self, groups: _Groups, factors: Factors) -> dict[Layout, Block]:
        """The blocks whose weights have a gradient, with this step's batch taken in."""
        current = {}
        for layout in self._blocks | factors:
            if (group := groups.get(self._named[layout.weight])) is not None:
                batch = factors.get(layout)
                options = group["decay"], group["damping"], group["update_every"]
                current[layout] = blocks.advanced(self._blocks.get(layout), batch, *options)
        return current

    def _directions(
        self, current: dict[Layout, Block], grads: dict[Tensor, Tensor], groups: _Groups
    ) -> dict[Tensor, Tensor]:
        """The gradients, preconditioned and clipped where a block covers them."""
        if not current:
            return grads
        solved, sizes = {}, []
        for layout, block in current.items():
            weight = self._named[layout.weight]
            bias = None if layout.bias is None else self._named[layout.bias]
            bias_grad = None if bias is None else grads.get(bias, torch.zeros_like(bias))
            matrix = layout.matrix(grads[weight], bias_grad)
            solved[layout] = weight, bias, block.solve(matrix)
            sizes.append(groups[weight]["lr"] ** 2 * (solved[layout][2] * matrix).sum())
        size = torch.stack([part.to(sizes[0].device) for part in sizes]).sum().abs()
        directions: dict[Any, Any] = {}
        for layout, (weight, bias, matrix) in solved.items():
            if (limit := groups[weight]["max_kl"]) is not None:
                matrix = matrix * (limit / size).sqrt().clamp_max(1).to(matrix.device)
            for param in (weight, bias):
                if param is not None and param not in directions:
                    directions[param] = grads.get(param, param).clone()
            layout.write(matrix, directions[weight], directions.get(bias))
        return grads | directions

    def _check_finite(
        self,
        values: dict[Tensor, Tensor],
        current: dict[Layout, Block],
        grads: dict[Tensor, Tensor],
    ) -> None:
        """One wait for the device. No entry of a factor is larger than its diagonal."""
        suspects = list(values.items())
        for layout, block in current.items():
            tensors = map(blocks.diagonal, (*block.factors, *block.inverses))
            suspects += [(self._named[layout.weight], tensor) for tensor in tensors]
        # Zero times a finite number is zero, and times any other NaN.
        marks = [(0 * tensor).sum().isnan() for _, tensor in suspects]
        if marks and (bad := torch.stack([mark.to(marks[0].device) for mark in marks])).any():
            culprits = [
                param for (param, _), flag in zip(suspects, bad.tolist(), strict=True) if flag
            ]
            first = next((p for p in culprits if not grads[p].isfinite().all()), None)
            culprit = culprits[0] if first is None else first
            name = next((repr(n) for n, p in self._named.items() if p is culprit), "a parameter")
            raise RuntimeError(
                f"The {'curvature or the step' if first is None else 'gradient'} of {name} is not "
                "finite, so KFAC took no step and kept its state. Skip the batch, lower lr or "
                "raise damping."
            )

    def _warn_if_blind(self, groups: _Groups, current: dict[Layout, Block]) -> None:
        blind = not (self._blocks or current or self._warned)
        if blind and any(param.ndim > 1 for param in groups):
            self._warned = True
            warnings.warn(
                "diffparams: KFAC has seen no linear map, convolution or embedding, so its steps "
                "are those of SGD. Call the module itself, uncompiled, after making the optimiser.",
                stacklevel=1,
            )

    def _warn_if_stalled(
        self, groups: _Groups, current: dict[Layout, Block], grads: dict[Tensor, Tensor]
    ) -> None:
        weights = [self._named[layout.weight] for layout in current]
        bounded = any(groups[weight]["max_kl"] is not None for weight in weights)
        if not (self._stall and weights and (bounded or self._setting.fisher == "empirical")):
            return
        lr = max(groups[weight]["lr"] for weight in weights)
        if self._stall.seen([grads[weight] for weight in weights], lr):
            self._stall = None
            warnings.warn(
                f"diffparams: KFAC has stalled: in {stall.WINDOW} steps, its gradient has changed "
                f"by under {stall.CHANGE:.0%}. The empirical Fisher and max_kl both shrink the "
                "steps while the errors are large. For a squared error, pass lr=0.3, "
                'fisher="sampled", likelihood="gaussian", max_kl=None, momentum=0, decay=0.5 and '
                'update_every=1. Otherwise try fisher="sampled" and a larger lr and max_kl.',
                stacklevel=1,
            )

    def state_dict(self) -> dict[str, Any]:
        """Return `torch.optim`'s dict, with `version`, `fisher`, `seed` and `blocks`."""
        own = stored.dump(self._blocks, self._setting.fisher, self._collector.seed)
        return super().state_dict() | own

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Resume exactly; or raise, and change nothing, if the state is of another model."""
        loaded = stored.load(state_dict, self._named, self._setting.fisher, self._setting.largest)
        seed = state_dict["seed"]
        super().load_state_dict(state_dict)
        self._blocks, self._collector.seed = loaded, seed
        self._collector.adopt(loaded)

    def __getstate__(self) -> dict[str, Any]:
        own = {"_setting": self._setting, "_blocks": self._blocks, "_named": self._named}
        return super().__getstate__() | own | {"_group": self._group, "_seed": self._collector.seed}

    def __setstate__(self, state: dict[str, Any]) -> None:
        # `load_state_dict` comes here too, with torch's entries alone.
        super().__setstate__({key: value for key, value in state.items() if key != "_seed"})
        if "_seed" in state:
            self._setting = _Setting(*self._setting)
            self._watch(state["_seed"])


def _decayed(grad: Tensor, param: Tensor, weight_decay: float) -> Tensor:
    return grad.add(param, alpha=weight_decay) if weight_decay else grad


def _check_setting(module: Any, fisher: Any, likelihood: Any, group: Any) -> None:
    if not isinstance(module, nn.Module):
        raise TypeError(
            f"KFAC watches a module, but got a {type(module).__name__}. "
            "Write KFAC(module, lr), and choose parameters or groups with params=."
        )
    wrapped = any(
        isinstance(part, nn.parallel.DistributedDataParallel) for part in module.modules()
    )
    if wrapped and group is None:
        raise TypeError(
            "Without group=, KFAC does not average its factors over processes, so the replicas of "
            "a DistributedDataParallel would drift apart. Pass group=; it needs no wrapper."
        )
    calls.check_watchable(module)
    if fisher not in ("empirical", "sampled"):
        raise ValueError(f"fisher must be 'empirical' or 'sampled', not {fisher!r}.")
    if not callable(likelihood) and likelihood not in likelihoods.NAMED:
        named = ", ".join(map(repr, likelihoods.NAMED))
        raise ValueError(f"likelihood must be {named} or a function, not {likelihood!r}.")


def _check_options(group: dict[str, Any]) -> None:
    ends = {"decay": 1, "momentum": 1}
    for name in ("lr", "damping", "decay", "momentum", "weight_decay"):
        value, end = group[name], ends.get(name, math.inf)
        if not isinstance(value, numbers.Real):
            raise TypeError(f"{name} must be a number, not {type(value).__name__}.")
        if not 0 <= float(value) < end:
            raise ValueError(f"{name} must be at least 0 and below {end}, not {value}.")
    if group["max_kl"] is not None and not group["max_kl"] > 0:
        raise ValueError(f"max_kl must be positive or None, not {group['max_kl']}.")
    checks.check_count(group["update_every"] or 0, "update_every", least=1)
