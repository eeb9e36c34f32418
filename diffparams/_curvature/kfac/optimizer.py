"""`KFAC`: natural-gradient descent with a Kronecker-factored Fisher matrix."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable
from typing import Any, Literal

import torch
from torch import Tensor, nn

from diffparams._curvature.kfac import options, stored
from diffparams._curvature.kfac.batch import Batch, local_batch, pooled_batch
from diffparams._curvature.kfac.blocks import BlockState
from diffparams._curvature.kfac.collector import Collector
from diffparams._curvature.kfac.likelihoods import Likelihood
from diffparams._curvature.kfac.options import Settings
from diffparams._curvature.kfac.step import Step, Stepper
from diffparams._curvature.layout import BlockLayout, diagonal
from diffparams._map.distributed.collectives import Ranks
from diffparams._map.ranks import JointCall, ProcessGroup, join
from diffparams._model.taps import calls
from diffparams._torch import engine
from diffparams._utils.fallbacks import warn_at_users_line
from diffparams._utils.pytrees import PyTree


class KFAC(torch.optim.Optimizer):
    """K-FAC for every use of a weight in a linear map, a convolution or an embedding.

    It watches the module's calls, so the training loop is the usual one. The loss must be a mean
    over the module's predictions. All other parameters take the step of `torch.optim.SGD`.

    A weight's direction is `G^-1 grad A^-1`, where `A` and `G` are the damped second moments of its
    inputs and of its outputs' gradients (Martens and Grosse 2015, arXiv 1503.05671). With the
    empirical Fisher and a `max_kl`, the steps adapt to the scale of the loss and of the targets.

    Args:
        module: The module that the loop calls.
        lr: The learning rate.
        damping: What is added to the Fisher matrix, shared out between its two factors.
        decay: The weight of the past in the running factors.
        momentum: As for SGD, on the preconditioned gradient.
        update_every: How many steps the inverses are kept for.
        weight_decay: Adds this multiple of the weights to the gradient.
        max_kl: Scales the step down until `lr^2 * gradient . direction` is at most this; or None
            for the plain natural gradient.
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
        likelihood: Likelihood = "categorical",
        params: Iterable[Tensor] | Iterable[dict[str, PyTree]] | None = None,
        max_factor_size: int = 4096,
        group: ProcessGroup | None = None,
    ) -> None:
        self._group = group
        self._settings = Settings(
            module=module, fisher=fisher, likelihood=likelihood, max_factor_size=max_factor_size
        )
        self._named: dict[str, Tensor] = {}
        self._blocks: dict[BlockLayout, BlockState] = {}
        self._gain = stored.initial_gain()
        defaults = {
            "lr": lr,
            "damping": damping,
            "decay": decay,
            "momentum": momentum,
            "update_every": update_every,
            "weight_decay": weight_decay,
            "max_kl": max_kl,
        }
        with join(group, "KFAC()", module) as call:
            options.check_settings(self._settings, has_process_group=group is not None)
            if params is None:
                params = module.parameters()
            super().__init__(params, defaults)
            if call is not None:
                call.meet()

        seed = 0
        if fisher == "sampled":
            seed = int(torch.randint(2**62, (), device="cpu"))
        self._start_watching(seed)

    def _start_watching(self, seed: int) -> None:
        settings = self._settings
        rank = 0
        if self._group is not None:
            rank = Ranks(self._group, "KFAC()", device=None).index
        self._collector = Collector(
            settings.module,
            self._named,
            likelihood=settings.likelihood if settings.fisher == "sampled" else None,
            max_size=settings.max_factor_size,
            seed=seed,
            rank=rank,
        )
        self._collector.restart(self._blocks)
        self._stop_watching = weakref.finalize(self, calls.undo_all, self._collector.undo)
        self._has_warned = False

    def add_param_group(self, param_group: dict[str, PyTree]) -> None:
        options.check_param_group(self.defaults | param_group)
        super().add_param_group(param_group)
        added = set(self.param_groups[-1]["params"])
        for name, param in self._settings.module.named_parameters():
            if param in added:
                self._named[name] = param

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Discard the gradients, and the statistics of the batches that gave them."""
        super().zero_grad(set_to_none)
        self._collector.clear()

    def close(self) -> None:
        """Stop watching the module. That also happens when the optimiser is deleted."""
        self._stop_watching()
        self._collector.arrived.clear()

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Take one step; or raise, and change nothing, if anything in it is not finite.

        Returns:
            What `closure` returns, or None.
        """
        loss = None
        with join(self._group, "KFAC.step()", self._settings.module) as call:
            if closure is not None:
                with torch.enable_grad():
                    loss = closure()
            try:
                with torch.no_grad(), engine.without_autocast():
                    self._take_step(self._gather_batch(call))
            finally:
                self._collector.clear()
                if call is not None:
                    # A block that another rank has seen first is then this rank's too.
                    self._collector.restart(self._blocks)
        return loss

    def _gather_batch(self, call: JointCall | None) -> Batch:
        params = [param for group in self.param_groups for param in group["params"]]
        if call is None:
            return local_batch(self._collector, params)

        names = {param: name for name, param in self._named.items()}
        call.agree(
            fisher=self._settings.fisher,
            likelihood=self._settings.likelihood,
            max_factor_size=self._settings.max_factor_size,
            param_groups=[group | {"params": len(group["params"])} for group in self.param_groups],
            weights={names.get(param, index): param for index, param in enumerate(params)},
            state=[self.state.get(param) or None for param in params],
            blocks=[(*map(diagonal, block.factors), block.age) for block in self._blocks.values()],
            gain=self._gain,
        )
        batch = pooled_batch(call, self._collector, params, known=list(self._blocks))
        # Every rank then has the same state, and can resume from any rank's.
        self._collector.seed = batch.seed
        return batch

    def _take_step(self, batch: Batch) -> None:
        groups = {}
        buffers = {}
        for group in self.param_groups:
            for param in group["params"]:
                if param in batch.grads:
                    groups[param] = group
                if "momentum_buffer" in self.state.get(param, ()):
                    buffers[param] = self.state[param]["momentum_buffer"]
        stepper = Stepper(
            named=self._named,
            groups=groups,
            momentum_buffers=buffers,
            blocks=self._blocks,
            gain=self._gain,
            is_empirical=self._settings.fisher == "empirical",
        )
        step = stepper.step(batch)
        self._check_has_curvature(step, batch)

        for param, value in step.values.items():
            param.copy_(value)
        for param, buffer in step.momentum_buffers.items():
            self.state[param]["momentum_buffer"] = buffer
        self._blocks |= step.blocks
        self._gain = step.gain

    def _check_has_curvature(self, step: Step, batch: Batch) -> None:
        """Raise or warn if there is no block at all, though a matrix has a gradient."""
        if self._blocks or step.blocks or all(param.ndim < 2 for param in step.values):
            return
        if not batch.was_watched:
            raise RuntimeError(
                "KFAC has not seen the forward pass that gave these gradients, so it has no "
                "curvature and took no step. Call the module itself after making the optimiser: "
                "not a Model of it, and not through compile() or a torch.func transform."
            )
        if not self._has_warned:
            self._has_warned = True
            warn_at_users_line(
                "KFAC has seen no linear map, convolution or embedding, so its steps "
                "are those of SGD. Call the module itself, uncompiled, after making the optimiser."
            )

    def state_dict(self) -> dict[str, PyTree]:
        """Return `torch.optim`'s dict, with `version`, `fisher`, `seed`, `gain` and `blocks`."""
        state = stored.OptimizerState(
            blocks=self._blocks, gain=self._gain, seed=self._collector.seed
        )
        return super().state_dict() | stored.dump(state, self._settings.fisher)

    def load_state_dict(self, state_dict: dict[str, PyTree]) -> None:
        """Resume exactly; or raise, and change nothing, if the state is of another model."""
        settings = self._settings
        state = stored.load(state_dict, self._named, settings.fisher, settings.max_factor_size)
        super().load_state_dict(state_dict)
        self._blocks = state.blocks
        self._gain = state.gain
        self._collector.seed = state.seed
        self._collector.restart(state.blocks)

    def __getstate__(self) -> dict[str, PyTree]:
        return super().__getstate__() | {
            "_settings": self._settings,
            "_group": self._group,
            "_named": self._named,
            "_blocks": self._blocks,
            "_gain": self._gain,
            "_seed": self._collector.seed,
        }

    def __setstate__(self, state: dict[str, PyTree]) -> None:
        super().__setstate__({key: value for key, value in state.items() if key != "_seed"})
        # `load_state_dict` comes here too, with torch's entries only.
        if "_seed" in state:
            self._start_watching(state["_seed"])
