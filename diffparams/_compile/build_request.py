"""What a backend needs to build one graph, in a form that can be sent to another process."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Hashable

import torch
from torch import Tensor, fx

from diffparams._compile import accelerator, nodes
from diffparams._torch import faking
from diffparams._torch.faking import TensorLayout


def dtype_name(dtype: torch.dtype) -> str:
    """Return the name under which `torch` has `dtype`, such as "float32"."""
    return str(dtype).removeprefix("torch.")


@dataclasses.dataclass(frozen=True)
class TorchSettings:
    """The global settings of torch that change what Inductor generates, or its key for that."""

    threads: int
    default_dtype: str
    deterministic: bool
    deterministic_only_warns: bool
    matmul_precision: str
    reduces_in_float16: bool
    reduces_in_bfloat16: bool

    @classmethod
    def capture(cls) -> TorchSettings:
        """Return the settings of this process."""
        matmul = torch.backends.cuda.matmul
        return cls(
            threads=torch.get_num_threads(),
            default_dtype=dtype_name(torch.get_default_dtype()),
            deterministic=torch.are_deterministic_algorithms_enabled(),
            deterministic_only_warns=torch.is_deterministic_algorithms_warn_only_enabled(),
            matmul_precision=matmul.fp32_precision,
            reduces_in_float16=matmul.allow_fp16_reduced_precision_reduction,
            reduces_in_bfloat16=matmul.allow_bf16_reduced_precision_reduction,
        )

    def apply(self) -> None:
        """Make these the settings of this process."""
        torch.set_num_threads(self.threads)
        torch.set_default_dtype(getattr(torch, self.default_dtype))
        torch.use_deterministic_algorithms(
            self.deterministic, warn_only=self.deterministic_only_warns
        )
        # torch has two switches for TF32, and raises when it reads them if they disagree.
        torch.set_float32_matmul_precision("high" if self.matmul_precision == "tf32" else "highest")
        matmul = torch.backends.cuda.matmul
        matmul.fp32_precision = self.matmul_precision
        matmul.allow_fp16_reduced_precision_reduction = self.reduces_in_float16
        matmul.allow_bf16_reduced_precision_reduction = self.reduces_in_bfloat16


@dataclasses.dataclass(frozen=True)
class BuildRequest:
    """A graph to build for inputs of given layouts. It holds no tensor of the user's.

    Attributes:
        code: The graph's Python code as it was first cut from the trace, which identifies it.
        result_count: So many of the first outputs must be contiguous and share no memory. The
            rest are residuals.
        name: What messages call the graph.
    """

    graph: fx.GraphModule
    code: str
    inputs: tuple[TensorLayout, ...]
    result_count: int
    is_backward: bool
    name: str

    @property
    def is_on_cpu(self) -> bool:
        """Whether all inputs are on the CPU."""
        return all(layout.device.type == "cpu" for layout in self.inputs)

    def fake_inputs(self) -> list[Tensor]:
        """Return new stand-ins for the inputs."""
        return faking.strided_stand_ins(self.inputs)

    def record_again(self) -> BuildRequest:
        """Return the request with a copy of its graph, whose every node has a fake value."""
        graph = faking.record_graph(self.graph, self.fake_inputs())
        return dataclasses.replace(self, graph=nodes.views_to_reshapes(graph))

    def key(self) -> Hashable:
        """Return all that the graph's native code depends on, within one process."""
        settings = TorchSettings.capture()
        outputs = (self.result_count, self.is_backward)
        return self.code, self.inputs, outputs, settings, accelerator.state()

    def to_json(self) -> str:
        """Return the request as one line of text, from which `from_json` makes an equal one."""
        inputs = [
            (layout.shape, layout.strides, dtype_name(layout.dtype), str(layout.device))
            for layout in self.inputs
        ]
        fields = {
            "code": self.code,
            "inputs": inputs,
            "result_count": self.result_count,
            "is_backward": self.is_backward,
        }
        return json.dumps(fields)

    @classmethod
    def from_json(cls, text: str) -> BuildRequest:
        """Make a request from the result of `to_json`, by running the graph's code on stand-ins."""
        fields = json.loads(text)
        inputs = tuple(
            TensorLayout(
                shape=tuple(shape),
                strides=tuple(strides),
                dtype=getattr(torch, dtype),
                device=torch.device(device),
            )
            for shape, strides, dtype, device in fields["inputs"]
        )
        namespace = fx.Graph().python_code("self").globals
        exec(fields["code"], namespace)

        def forward(*tensors: Tensor) -> object:
            return namespace["forward"](None, *tensors)

        graph = faking.record_graph(forward, faking.strided_stand_ins(inputs))
        return cls(
            graph=nodes.views_to_reshapes(graph),
            code=fields["code"],
            inputs=inputs,
            result_count=fields["result_count"],
            is_backward=fields["is_backward"],
            name="a graph",
        )
