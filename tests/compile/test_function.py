import copy
import cProfile
import inspect
import os
import subprocess
import sys
import threading
import time

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import diffparams as dp
from diffparams._compile import backends
from diffparams._compile.accelerator import CPU_LOOP
from diffparams._torch import inductor
from tests.oracles import assert_gradient, flat, plain_gradient
from tests.zoo import CASES


@pytest.mark.slow
def test_backward_through_an_inner_gradient():
    case = CASES["batch_norm"]()
    batch, before = case.batch(4, 0), copy.deepcopy(case.model.state_dict())

    @dp.compile
    def penalty(net, *, batch):
        return flat(dp.gradient(case.loss, net, batch).grads).square().sum()

    assert_gradient(
        penalty(case.model, batch=batch),
        lambda: flat(plain_gradient(case.loss, case.model, batch)[1]).square().sum(),
        case.model.parameters(),
    )
    assert_close(case.model.state_dict(), before)


def test_detach_no_grad_and_custom_backward_passes_are_kept():
    class Reversed(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.clone())
        backward = staticmethod(lambda ctx, grad: -5 * grad)

    def fn(x):
        with torch.no_grad():
            constant = x * x
        return x * x.detach() + constant + Reversed.apply(x), constant

    x = torch.tensor(3.0, requires_grad=True)
    value, constant = dp.compile(fn)(x)
    value.backward()
    assert (x.grad, constant.requires_grad) == (3 - 5, False)


def test_unused_outputs_and_inputs_take_no_part_in_the_backward_pass():
    x, other = torch.zeros(2, requires_grad=True), torch.ones(2, requires_grad=True)
    double, _, _ = dp.compile(lambda x, other: (2 * x, x.sqrt(), other.exp()))(x, other)
    double.sum().backward()
    assert (x.grad.tolist(), other.grad) == ([2, 2], None)


def test_a_captured_tensor_that_needs_a_gradient_is_refused():
    net, weight = nn.Linear(2, 2), torch.ones(2)
    with pytest.raises(RuntimeError, match="not among its arguments"):
        dp.compile(lambda x: net(x))(torch.ones(2))
    scaled = dp.compile(lambda x: x * weight)
    scaled(torch.ones(2))
    weight.requires_grad_()
    with pytest.raises(RuntimeError, match="not among its arguments"):
        scaled(torch.ones(2))
    assert_close(dp.compile(lambda x: x * weight.detach())(torch.ones(2)), torch.ones(2))


CAPTURED, SCALAR = torch.tensor([1.0, 2.0]), torch.tensor(1.0)


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: x if x.sum() > 0 else -x,
        lambda x: x * CAPTURED.sum().item(),
        lambda x: x * (SCALAR * 2).item(),
        lambda x: x * float(torch.tensor(2.0) + SCALAR),
        lambda x: x * CAPTURED.tolist()[0],
        lambda x: x * float(CAPTURED.cpu().numpy()[0]),
        lambda x: x * torch.tensor([CAPTURED[0], CAPTURED[1]]),
        lambda x: x[x > 0].mean(),
    ],
)
def test_reading_values_runs_uncompiled_with_one_warning_at_the_line(fn):
    for x in (torch.tensor([1.0, 2.0]), torch.tensor([-3.0, 1.0])):
        CAPTURED.add_(1)
        SCALAR.add_(1)
        with pytest.warns(UserWarning, match="uncompiled") as caught:
            assert_close(dp.compile(fn)(x), fn(x))
        assert [(w.filename, w.lineno) for w in caught] == [(__file__, fn.__code__.co_firstlineno)]


def test_writes_to_arguments_captured_tensors_and_grad_happen_once_uncompiled():
    x, total, net = torch.zeros(2), torch.zeros(2), nn.Linear(2, 1)
    count = torch.tensor(0)
    for fn, argument in [
        (lambda x: x[:1].add_(1), x),
        (lambda x: total.add_(x), x),
        (lambda x: count.add_(1), x),
        (lambda net: net(x).sum().backward(), net),
        (lambda net: dp.accumulate(net, {"bias": torch.ones(1)}), net),
    ]:
        with pytest.warns(UserWarning, match="uncompiled"):
            dp.compile(fn)(argument)
    assert (x.tolist(), total.tolist(), count, net.bias.grad) == ([1, 0], [1, 0], 1, 2)


def scale_a_row(x):
    y = x.T.sin()
    y[1].mul_(x[:, 0])
    return y


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: F.linear(x.view(2, 2, 3), x, x[:, 0]).relu_(),
        lambda x: x.exp().as_strided((2, 2), (1, 4), 1),
        scale_a_row,
    ],
)
def test_writes_to_views_compile(fn):
    def results(fn):
        value = fn(x)
        return value, torch.autograd.grad(value.cos().sum(), x)

    x = torch.randn(4, 3, requires_grad=True)
    assert_close(results(dp.compile(fn)), results(fn))


@pytest.mark.slow
def test_an_in_place_activation_on_sequences_compiles_in_maml():
    def meta_gradient(compile):
        tasks = dp.maml(lambda n, x: n(x).square().mean(), net, sgd, x, -x, compile=compile)
        return torch.autograd.grad(tasks.losses.sum(), [*net.parameters()])

    net = nn.Sequential(nn.Linear(2, 3), nn.ReLU(inplace=True), nn.Linear(3, 1))
    sgd, x = dp.updaters.SGD(0.1), torch.randn(2, 3, 4, 2)
    assert_close(meta_gradient(True), meta_gradient(False))


def test_a_bug_surfaces_as_itself():
    with pytest.raises(RuntimeError, match="mat1 and mat2 shapes cannot be multiplied"):
        dp.compile(nn.Linear(3, 1))(torch.ones(1, 2))


def test_transforms_see_through_compiled_code():
    cube, x = dp.compile(lambda x: x**3), torch.tensor(2.0)
    assert cube(x) == 8
    assert torch.func.grad(torch.func.grad(cube))(x) == 12
    assert torch.func.jvp(cube, (x,), (x,))[1] == 24
    assert torch.func.vmap(cube)(x.expand(2)).tolist() == [8, 8]
    assert dp.compile(lambda x: cube(x) + 1)(x) == 9


def test_a_compiled_loss_can_be_differentiated_twice():
    net = nn.Linear(1, 1, bias=False)
    slope = dp.gradient(dp.compile(lambda net, _: net.weight.sum() ** 3), net, None).grads["weight"]
    assert_close(torch.autograd.grad(slope, net.weight)[0], 6 * net.weight)


def test_a_backward_pass_that_compiled_code_lacks_is_refused():
    x = torch.ones(2, requires_grad=True)
    with pytest.raises(RuntimeError, match="no create_graph=True"):
        torch.autograd.grad(dp.compile(torch.sin)(x).sum(), x, create_graph=True)


def check_random_numbers_and_memory():
    def fn(x):
        kept = F.dropout(x)
        return kept, kept.clone(), F.dropout(x), x.view(10, 10).T

    compiled, x = dp.compile(fn), torch.ones(100, requires_grad=True)
    torch.manual_seed(1)
    first, second = compiled(x), compiled(x)
    torch.manual_seed(1)
    assert_close(compiled(x), first)
    assert (first[0] != first[2]).any()
    assert (first[0] != second[0]).any()
    assert len({t.untyped_storage().data_ptr() for t in (x, *first, *second)}) == 9
    first[0].sum().backward()
    assert_close(x.grad, first[0])


def test_random_numbers_repeat_from_a_seed_and_results_share_no_memory():
    check_random_numbers_and_memory()


@pytest.mark.inductor
def test_random_numbers_repeat_and_results_share_no_memory_in_native_code():
    check_random_numbers_and_memory()


@pytest.mark.inductor
def test_native_code_draws_the_numbers_that_the_function_would():
    def fn(x):
        return x + torch.randn_like(x) + torch.rand(3) + torch.randint(9, (3,))

    torch.manual_seed(1)
    expected = fn(torch.ones(3))
    torch.manual_seed(1)
    assert_close(dp.compile(fn)(torch.ones(3)), expected)


def test_threads_compile_and_call_at_once():
    results = {}

    def work(index):
        results[index] = dp.compile(lambda x: x * index)(torch.ones(())).item()

    threads = [threading.Thread(target=work, args=(index,)) for index in range(4)]
    [thread.start() for thread in threads]
    [thread.join() for thread in threads]
    assert results == {0: 0, 1: 1, 2: 2, 3: 3}


def test_a_profiler_outlives_a_trace():
    with cProfile.Profile() as profile:
        dp.compile(lambda x: x + 1)(torch.ones(()))
        inspect.cleandoc("")
    assert inspect.cleandoc.__code__ in [entry.code for entry in profile.getstats()]


def test_a_long_compile_says_so_and_a_failed_one_runs_uncompiled(monkeypatch, caplog):
    def fail(*_):
        while not caplog.text:
            time.sleep(0.01)
        raise OSError("no space left")

    monkeypatch.setenv("DIFFPARAMS_BACKEND", "inductor")
    monkeypatch.setattr(backends, "_QUIET_SECONDS", 0)
    monkeypatch.setattr(inductor, "inductor_compile", fail)
    with pytest.warns(UserWarning, match="Inductor failed on cosh.*no space left"):
        assert dp.compile(torch.cosh)(torch.zeros(())) == 1
    assert "compiling cosh" in caplog.text


def run_python(code, **environment):
    done = subprocess.run(
        [
            sys.executable,
            "-W",
            "always::UserWarning",
            "-c",
            f"import torch, diffparams as dp\n{code}",
        ],
        env=os.environ | {"DIFFPARAMS_BACKEND": "inductor"} | environment,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    return done


@pytest.mark.slow
def test_without_a_compiler_it_warns_once_and_runs():
    code = "print(*(dp.compile(f)(torch.zeros(())).item() for f in (torch.exp, torch.sin)))"
    done = run_python(code, CXX="no-such-compiler")
    assert done.stdout == "1.0 0.0\n"
    assert done.stderr.count("UserWarning: diffparams: no C++ compiler") == 1


@pytest.mark.inductor
def test_a_second_process_finds_the_code_on_disk():
    code = (
        "import sys; dp.compile(lambda x: (x @ x).tanh())(torch.ones(9, 9))\n"
        "hits = torch._dynamo.utils.counters['inductor']['fxgraph_cache_hit']\n"
        "print(hits, 'torch._inductor.compile_fx' in sys.modules)"
    )
    run_python(code)
    assert run_python(code).stdout == ("0 False\n" if CPU_LOOP.get() else "1 True\n")


class Quantised(torch.Tensor):
    """Has no memory that a kernel could read."""

    def __new__(cls, codes):
        made = cls._make_wrapper_subclass(
            cls, codes.shape, dtype=torch.float32, device=codes.device
        )
        made.codes = codes
        return made

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        return func(*[a.codes / 2 if isinstance(a, cls) else a for a in args], **kwargs or {})


def test_a_tensor_with_ops_of_its_own_runs_uncompiled():
    x, weight = torch.ones(2), Quantised(torch.tensor([1, 3]))
    scale = dp.compile(lambda x, weight: x * weight)
    assert scale(x, x).tolist() == [1, 1]
    with pytest.warns(match="uncompiled.*Quantised"):
        assert scale(x, weight).tolist() == [0.5, 1.5]


@pytest.mark.cpu
@pytest.mark.inductor
def test_kernels_get_the_values_of_lazy_tensors():
    double, x = dp.compile(lambda x: 2 * x), torch.ones((), requires_grad=True)
    negated = torch.tensor(1 + 3j).conj().imag
    assert torch.autograd.grad(double(x), x, negated)[0].item() == -6
    assert torch.autograd.grad(double(x).sgn(), x)[0].item() == 0
    assert double(negated.requires_grad_()).item() == -6


@pytest.mark.cpu
@pytest.mark.inductor
def test_the_zero_tangents_of_forward_mode_have_memory_for_kernels_to_read():
    def slope(x, fixed):
        return torch.func.jvp(lambda x: torch.cat([x, fixed]).sin(), (x,), (x,))[1]

    x, fixed = torch.randn(3), torch.randn(2)
    assert_close(dp.compile(slope)(x, fixed), torch.cat([x.cos() * x, torch.zeros(2)]))


class Tracker(nn.Module):
    """Changes its buffers in each way that there is, and reads them afterwards."""

    def __init__(self):
        super().__init__()
        self.norms = nn.Sequential(
            nn.BatchNorm1d(2), nn.InstanceNorm1d(2, track_running_stats=True)
        )
        self.register_buffer("calls", torch.zeros(()))
        self.register_buffer("peak", torch.ones(()))

    def forward(self, x):
        self.calls += 1
        self.peak = torch.maximum(self.peak, x.detach().max())
        return (self.norms(x) * x * self.calls / self.peak).sin().sum()


@pytest.mark.parametrize("mode", ["train", "eval"])
def test_buffers_are_updated_as_in_plain_calls(mode):
    def run(net, call):
        total = call(net, xs[0]) + call(net, xs[1])
        return total, torch.autograd.grad(total, list(net.parameters())), net.state_dict()

    xs, nets = 3 * torch.randn(2, 4, 2, 5), [Tracker().train(mode == "train") for _ in range(2)]
    for net in nets:
        # The second call's write would spoil the first call's graph.
        net.register_forward_pre_hook(lambda net, _: setattr(net, "calls", net.calls.clone()))
    assert_close(run(nets[0], dp.compile(Tracker.__call__)), run(nets[1], Tracker.__call__))


@pytest.mark.filterwarnings("ignore:diffparams.*uncompiled")
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_a_buffer_that_is_written_in_place_stays_the_same_tensor(mode):
    net, plain, x = Tracker(), Tracker(), torch.randn(4, 2, 5)
    calls = net.calls
    with mode():
        for _ in range(2):
            assert_close(dp.compile(net)(x), plain(x))
    assert net.calls is calls
    assert_close(net.state_dict(), plain.state_dict())


def test_a_module_that_is_given_twice_is_updated_twice():
    net, x = nn.BatchNorm1d(2), torch.randn(3, 2)
    with pytest.warns(UserWarning, match="uncompiled.*share one"):
        dp.compile(lambda first, second: first(second(x)))(net, net)
    assert net.num_batches_tracked == 2


def test_a_gradient_on_a_captured_batch_is_compiled():
    net, x = nn.Linear(2, 1), torch.randn(3, 2)
    slope = dp.compile(lambda net: dp.gradient(lambda net, x: net(x).sum(), net, x).grads["weight"])
    assert_close(slope(net), x.sum(0, keepdim=True))


@pytest.mark.cpu
@pytest.mark.slow
def test_an_op_that_takes_a_function_falls_back_with_a_reason_in_words():
    def loss(net, x):
        (halved,) = torch.while_loop(lambda y: y.norm() > 1, lambda y: (y / 2,), (x,))
        return net(halved).sum()

    xs = torch.tensor([[3.0, 0.0], [0.0, 5.0]])
    with pytest.warns(UserWarning, match="an op that takes a function"):
        grads = dp.client_grads(loss, nn.Linear(2, 1), xs).grads["weight"]
    assert_close(grads, torch.tensor([[[0.75, 0.0]], [[0.0, 0.625]]]))
