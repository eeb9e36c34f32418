"""A graph that also calls torch's kernels keeps Inductor's wrapper, but as a library of its own.

The wrapper then needs no optimising, and is compiled beside the graph's kernels. It gets their
addresses with each call: two graphs may have one wrapper, and so one library.
"""

from __future__ import annotations

import ctypes
import re
import struct
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from diffparams._torch import inductor

_WRAPPER = re.compile(
    r"^(#include <torch/csrc/inductor/cpp_wrapper/cpu\.h>$.*?^void inductor_entry_impl\()"
    r"(.*?^\) \{$)(.*?^\}) // inductor_entry_impl$",
    re.MULTILINE | re.DOTALL,
)
_DECLARATION = re.compile(r'extern "C"\s+void\s+(\w+)(\([^)]*\));')
_SOURCE = """
// It would bring in headers that take longer to read than all the rest.
#undef TORCH_INDUCTOR_PRECOMPILE_HEADERS
%s void (*const* kernels)(), %s
%s
%s
// Takes over the tensors in a list of capsules, and returns such a list.
extern "C" PyObject* run(void (*const* kernels)(), PyObject* given) {
  constexpr int INPUTS = %d, OUTPUTS = %d;
  AtenTensorHandle inputs[INPUTS + 1] = {}, outputs[OUTPUTS] = {};
  for (int i = 0; i < INPUTS; ++i)
    inputs[i] = AtenTensorHandle(PyCapsule_GetPointer(PyList_GET_ITEM(given, i), nullptr));
  try {
    inductor_entry_impl(kernels, inputs, outputs);
  } catch (const std::exception& error) {
    PyErr_SetString(PyExc_RuntimeError, error.what());
  }
  PyObject* made = PyErr_Occurred() ? nullptr : PyList_New(OUTPUTS);
  for (int i = 0; made && i < OUTPUTS; ++i)
    PyList_SET_ITEM(made, i, PyCapsule_New(outputs[i], nullptr, nullptr));
  return made;
}
"""


class Wrapper(NamedTuple):
    """Its `source` takes a table of these `kernels`."""

    source: str
    kernels: list[str]


def write(source: str, inputs: int, outputs: int) -> Wrapper | None:
    """None unless the wrapper maps so many tensors to so many, with no help from its Python."""
    if (found := _WRAPPER.search(source)) is None or "return output_tensors\n" not in source:
        return None
    head, parameters, body = found.groups()
    given = sorted(map(int, re.findall(r"output_handles\[(\d+)\] = (?!nullptr)", body)))
    if given != list(range(outputs)) or (inputs and f"(input_handles, {inputs});" not in body):
        return None
    if "constants_tensor" in source:
        return None
    declared = dict(_DECLARATION.findall(head))
    pointers = "\n".join(
        f"const auto {name} = reinterpret_cast<void (*){signature}>(kernels[{index}]);"
        for index, (name, signature) in enumerate(declared.items())
    )
    parts = _DECLARATION.sub("", head), parameters, pointers, body
    return Wrapper(_SOURCE % (*parts, inputs, outputs), list(declared))


class Mixed:
    """Runs the library that a `Wrapper` became."""

    def __init__(self, library: ctypes.CDLL, kernels: list[int]) -> None:
        # It holds the interpreter's lock, which the wrapper releases itself.
        signature = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_char_p, ctypes.py_object)
        self._run = signature(("run", library))
        self._kernels = struct.pack(f"{len(kernels)}P", *kernels)

    def __call__(self, inputs: list[Tensor]) -> Sequence[Tensor]:
        handles = inductor.to_handles(inputs)
        inputs.clear()
        return inductor.from_handles(self._run(self._kernels, handles))
