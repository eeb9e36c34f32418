"""Turn the logged uses of the parameters, and the gradients of their outputs, into terms."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from torch import Tensor

from diffparams._model.use_log import UseLog
from diffparams._ops import terms
from diffparams._ops.factored.change import join_products, join_rows
from diffparams._ops.terms import Dense, LowRank, Patches, Rows, Term, Tied
from diffparams._ops.uses import Convolution, Lookup, Use
from diffparams._torch import samples


class TermProbe:
    """The base of the probes that take the place of some parameters' gradients.

    Each use of such a parameter runs on a *proxy weight*: a variable with the weight's value, whose
    gradient is never taken. The backward pass gives the gradient of the use's output instead, which
    with the use's input makes a term.

    Attributes:
        proxy_weights: A second variable for each parameter, which `differentiate` sets.
    """

    covers_params = True
    proxy_weights: Sequence[Tensor] = ()
    _log: UseLog

    def read(self, grads: Sequence[Tensor | None]) -> list[list[Term]]:
        """Return each parameter's factored terms, from the gradients by the log's edges."""
        addends: list[list[Term]] = [[] for _ in self.proxy_weights]
        for use, grad in self._log.with_grads(grads):
            if grad is not None:
                addends[use.slot].append(_term_of(use, grad))
        return [_join_terms(param_terms) for param_terms in addends]

    def grads_of_client(
        self, factored: list[list[Term]], grads: Sequence[Tensor | None], client: int
    ) -> Iterator[Tensor | None]:
        """Form one client's gradients, one at a time and flat, to compare them with plain torch."""

        def of_client(tensor: Tensor) -> Tensor:
            return samples.sample_at(tensor, client)[None]

        for addends in self.with_dense_parts(factored, grads):
            formed = [terms.map_tensors(of_client, term).dense().flatten() for term in addends]
            yield sum(formed[1:], formed[0]) if formed else None

    @staticmethod
    def with_dense_parts(
        factored: list[list[Term]], grads: Sequence[Tensor | None]
    ) -> list[list[Term]]:
        """Return each parameter's terms: what `read` gave, and what reached the weight itself."""
        complete = []
        for addends, grad in zip(factored, grads, strict=True):
            if grad is None:
                complete.append(addends)
            else:
                complete.append([*addends, Dense(grad)])
        return complete


def _term_of(use: Use, grad: Tensor) -> Term:
    """Return one client's term for a use whose output has the gradient `grad`."""
    if isinstance(use.op, Convolution):
        return Patches(input=use.input, grad=grad, op=use.op, shape=tuple(use.weight.shape))
    if isinstance(use.op, Lookup):
        return Rows(ids=use.input.long(), rows=grad, height=len(use.weight))
    input = use.input
    if input.dtype != use.weight.dtype:
        input = input.to(use.weight.dtype)
        grad = grad.to(use.weight.dtype)
    if use.op.transposed:
        return LowRank(left=input.t(), right=grad)
    return LowRank(left=grad.t(), right=input)


def _join_terms(addends: list[Term]) -> list[Term]:
    """Put the rows of all of one client's linear maps and lookups into a single term."""
    if len(addends) < 2:
        return addends
    linears = [term for term in addends if isinstance(term, LowRank)]
    lookups = [term for term in addends if isinstance(term, Rows)]
    if linears and lookups:
        return [Tied(linear=join_products(linears), lookup=join_rows(lookups))]
    if linears:
        return [join_products(linears)]
    if lookups:
        return [join_rows(lookups)]
    # The weight is a convolution's, which has too many axes for the other kinds of use.
    return addends
