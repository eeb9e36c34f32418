"""One model, one loss and one batch.

- A module as a value: `take_apart` gives a `ModuleSpec` and tensors, which make a `Model`.
- Running the user's code: `binding` puts those tensors into a `module_copy`.
- One gradient: `gradient.differentiate`, to which `taps/` and `factoring/` add probes.
- What is known of the user's code: `inspection/` tries it, and `fingerprint/` reads its state.
- Data: `trees` flattens any pytree, and `batches/` has the markers for steps and pieces.
"""

from diffparams._model import model_pytree  # noqa: F401
