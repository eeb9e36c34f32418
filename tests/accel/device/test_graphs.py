"""CUDA graphs change no result. These run on CUDA, and on the simulated device's stand-in."""

import concurrent.futures
import gc

import pytest
import torch
import torch.nn.functional as F

import diffparams as dp
from diffparams._compile import cache
from diffparams._compile.native.cuda_graphs import replays as cuda_graphs
from diffparams._model import trees
from diffparams._utils import memory
from diffparams._utils.accelerators import CUDA_GRAPHS
from tests.device.scenarios import SCENARIOS

CALLS = cuda_graphs.WARM_UP + 4
"""Enough for the capture, the checked replay, and three replays whose results are used."""


@pytest.fixture(autouse=True)
def replays(device, monkeypatch):
    """The graphs that were replayed, once for each time."""
    monkeypatch.setenv("DIFFPARAMS_CUDA_GRAPHS", "1")
    kind, found = torch.get_device_module(device).CUDAGraph, []
    replay = kind.replay
    monkeypatch.setattr(kind, "replay", lambda graph: (found.append(id(graph)), replay(graph)))
    return found


def step(h, x, w, rate):
    h = h - rate * (h @ w.T + x).tanh()
    return h, h.square().sum()


def problem(device):
    shapes = (2, 3), (CALLS, 2, 3), (3, 3)
    return [torch.randn(s, dtype=torch.float64, device=device).requires_grad_() for s in shapes]


def plain_loop(step, h, xs, *args):
    ys = []
    for x in xs:
        h, y = step(h, x, *args)
        ys.append(y)
    return h, torch.stack(ys)


def with_gradients(result, inputs):
    return result, torch.autograd.grad(result[0].sum() + result[1].sum(), inputs)


def check_loop(device):
    """Two loops are run before either's backward pass, and with different rates on the CPU."""
    cases = [(problem(device), torch.tensor(rate).double()) for rate in (0.1, 0.3)]
    results = [dp.unroll(step, h, xs, args=(w, r), compile=True) for (h, xs, w), r in cases]
    for result, (inputs, rate) in zip(results, cases, strict=True):
        expected = with_gradients(plain_loop(step, *inputs, rate), inputs)
        torch.testing.assert_close(with_gradients(result, inputs), expected)


def test_replays_overwrite_no_result_or_residual_and_follow_a_rate_on_the_cpu(device, replays):
    check_loop(device)
    assert len(set(replays)) == 2, "one forwards and one backwards"
    assert len(replays) == 2 * (2 * CALLS - cuda_graphs.WARM_UP)


@pytest.mark.cuda
@pytest.mark.inductor
def test_inductors_kernels_are_replayed(device, replays):
    check_loop(device)
    assert len(set(replays)) == 2


def test_replays_do_not_wait(device, counting_waits, replays):
    check_loop(device)
    replays.clear()
    h, xs, w = inputs = problem(device)
    with counting_waits() as waits:
        rate = torch.tensor(0.2).double()
        with_gradients(dp.unroll(step, h, xs, args=(w, rate), compile=True), inputs)
    assert (len(waits), len(replays)) == (0, 2 * CALLS)


def test_a_rate_on_the_cpu_gets_its_gradient(device):
    h, xs, w = problem(device)
    rate = torch.tensor(0.1, dtype=torch.float64, requires_grad=True)
    found = with_gradients(dp.unroll(step, h, xs, args=(w, rate), compile=True), [rate])
    torch.testing.assert_close(found, with_gradients(plain_loop(step, h, xs, w, rate), [rate]))


def test_a_counter_on_the_cpu_stays_there_and_counts(device, replays):
    def counting(carry, _):
        total, count = carry
        return (total + 1 / count, count + 1), None

    start = torch.zeros(2, device=device), torch.tensor(1.0)
    (total, count), _ = dp.unroll(counting, start, length=CALLS, compile=True)
    torch.testing.assert_close(count, torch.tensor(CALLS + 1.0))
    assert total[0].item() == pytest.approx(sum(1 / n for n in range(1, CALLS + 1)))
    assert replays


def noisy(h, x, w, rate):
    return step(F.dropout(h, 0.3) + torch.randn_like(h) * torch.rand(()), x, w, rate)


@pytest.mark.parametrize("method", [dp.methods.Reverse(), dp.methods.Checkpoint()], ids=repr)
@pytest.mark.parametrize("backend", ["trace", pytest.param("inductor", marks=pytest.mark.cuda)])
def test_random_numbers_are_those_without_graphs(method, backend, device, replays, monkeypatch):
    monkeypatch.setenv("DIFFPARAMS_BACKEND", backend)
    h, xs, w = inputs = problem(device)

    def run():
        cache.clear()
        torch.manual_seed(1)
        result = dp.unroll(noisy, h, xs, args=(w, 0.1), method=method, compile=True)
        return with_gradients(result, inputs), torch.rand(3, device=device), torch.rand(3)

    found, count = run(), len(replays)
    monkeypatch.delenv("DIFFPARAMS_CUDA_GRAPHS")
    torch.testing.assert_close(found, run())
    assert len(replays) == count > 1


@pytest.mark.parametrize(
    "name", ["client_grads-stacked", "client_stats-stacked", "round-stacked", "maml", "adapt-Adam"]
)
def test_each_verb_replays_graphs_and_gives_its_eager_result(name, device, replays):
    def built(compile):
        torch.manual_seed(0)
        return SCENARIOS[name](lambda value: value.to(device), 1, compile)

    run, expected = built(True), trees.split(built(False)())[0]
    for result in [run() for _ in range(CALLS - 1)]:
        torch.testing.assert_close(trees.split(result)[0], expected)
    assert len(replays) > len(set(replays))


def replayed(runner, device):
    return cuda_graphs._Replayed(runner, device, random=False)


def check_calls(run, expected, device):
    inputs = [torch.randn(4, 3, device=device) for _ in range(CALLS)]
    for x, found in zip(inputs, [run([x]) for x in inputs], strict=True):
        torch.testing.assert_close(list(found), expected(x), check_stride=True)


def test_outputs_keep_their_strides_even_with_gaps_or_overlaps(device, replays):
    def views(x):
        y = 2 * x
        return [y.T, y[:, :2], y[1].expand(5, 3), y[:0], x, y > 0]

    check_calls(replayed(lambda inputs: views(*inputs), device), views, device)
    assert len(replays) == 4


def test_inputs_may_have_gaps_or_overlaps(device, replays):
    run = replayed(lambda inputs: [inputs[0] + inputs[1]], device)
    for _ in range(CALLS):
        x = torch.randn(4, 5, device=device)
        a, b = x[:, 1:3], x[2, 3:].expand(4, 2)
        torch.testing.assert_close(run([a, b])[0], a + b)
    assert len(replays) == 4


def test_a_failed_capture_leaves_the_results_the_generator_and_later_captures_alone(
    device, replays
):
    def waiting(x):
        return [x * x.sum().item()]

    check_loop(device)
    replays.clear()
    with pytest.warns(UserWarning, match="cuda_graphs failed.*The fault is ours"):
        check_calls(replayed(lambda inputs: waiting(*inputs), device), waiting, device)
    assert not replays
    assert gc.isenabled()
    CUDA_GRAPHS.failure = None
    check_calls(replayed(lambda inputs: [-inputs[0]], device), lambda x: [-x], device)
    assert len(replays) == 4


def test_a_replay_that_differs_is_noticed_and_never_used(device, replays):
    factor, ones = torch.tensor(0.0), torch.ones(2, device=device)
    run = replayed(lambda inputs: [inputs[0] * factor], device)
    with pytest.warns(UserWarning, match="cuda_graphs failed.*other results"):
        found = [(factor.fill_(call), run([ones]))[1][0].tolist() for call in range(CALLS)]
    assert found == [[call, call] for call in range(CALLS)]
    assert len(replays) == 1


@torch.library.custom_op("diffparams_tests::logged", mutates_args=())
def logged(x: torch.Tensor) -> torch.Tensor:
    return x + 1


logged.register_fake(torch.empty_like)


@pytest.mark.parametrize(
    "fn",
    [logged, torch.linalg.inv, lambda x: x + torch.arange(3.0).to(x.device), lambda x: x.cpu() + 1],
    ids=["custom op", "linalg", "upload", "download"],
)
def test_a_graph_with_work_on_the_host_is_not_even_tried(fn, device, replays):
    compiled = dp.compile(lambda x: fn(x))
    for _ in range(CALLS):
        x = torch.randn(3, 3, dtype=torch.float64, device=device)
        torch.testing.assert_close(compiled(x), fn(x))
    assert not replays


def test_graphs_stay_within_their_share_of_the_memory(device, replays, monkeypatch):
    gc.collect()
    monkeypatch.setattr(memory, "total", lambda _: cuda_graphs._SHARE * 150)
    first, second = (replayed(lambda inputs: [-inputs[0]], device) for _ in range(2))
    for run in (first, second):
        check_calls(run, lambda x: [-x], device)
    assert len(replays) == 4, "each holds 96 bytes"
    del first
    check_calls(second, lambda x: [-x], device)
    assert len(replays) > 4


def test_large_kernels_are_launched_one_by_one(device, replays):
    compiled = dp.compile(lambda x: x + 1)
    for _ in range(CALLS):
        compiled(torch.zeros(2**21, device=device))
    assert not replays


def test_another_stream_runs_without_graphs(device, replays):
    cuda = torch.get_device_module(device)
    with cuda.stream(cuda.Stream(device)):
        check_loop(device)
    assert not replays


def test_a_change_of_the_libraries_settings_is_captured_anew(device, replays, monkeypatch):
    run = replayed(lambda inputs: [-inputs[0]], device)
    check_calls(run, lambda x: [-x], device)
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    check_calls(run, lambda x: [-x], device)
    assert len(replays) == 8


def test_a_graph_captured_in_inference_mode_runs_outside_it(device, replays):
    run = replayed(lambda inputs: [-inputs[0]], device)
    with torch.inference_mode():
        check_calls(run, lambda x: [-x], device)
    check_calls(run, lambda x: [-x], device)
    assert len(replays) == 4 + CALLS


def test_threads_take_turns(device, replays):
    run = replayed(lambda inputs: [inputs[0].sin() + 1], device)
    check_calls(run, lambda x: [x.sin() + 1], device)
    inputs = torch.randn(60, 4, 3, device=device)
    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        found = list(pool.map(lambda x: run([x])[0], inputs))
    torch.testing.assert_close(torch.stack(found), inputs.sin() + 1)


def test_a_misspelt_switch_is_refused(device, monkeypatch):
    monkeypatch.setenv("DIFFPARAMS_CUDA_GRAPHS", "off")
    with pytest.raises(ValueError, match="DIFFPARAMS_CUDA_GRAPHS"):
        dp.compile(lambda x: x + 1)(torch.ones(2, device=device))
