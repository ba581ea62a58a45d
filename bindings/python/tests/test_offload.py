"""`offload`, beside the same model resident on the device. Every result must be equal, bit for bit."""

import copy
import gc
import io
import itertools
import random
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
from conftest import needs_fork, needs_gpu, run

torch = pytest.importorskip("torch")

import pinpool  # noqa: E402
from offloading import (  # noqa: E402
    LAYER,
    WIDTH,
    Awkward,
    Stack,
    assert_same_state,
    is_mirrored,
    least,
    note_mirrored,
    twins,
)
from offloading import late_link as late_link  # noqa: E402
from pinpool.torch import offload  # noqa: E402
from torch import nn  # noqa: E402


@pytest.mark.parametrize("layers", [1, 2, 3, 5, 8])
def test_any_order_is_right_and_keeps_to_the_budget(device, layers):
    model, resident, x = twins(Stack, device)
    handle, draw = offload(model, device, layers * LAYER), random.Random(layers)
    for _ in range(30):
        order = draw.choice([None, draw.choices(range(8), k=draw.randint(1, 12))])
        assert torch.equal(model(x, order), resident(x, order))
    assert torch.equal(model.layers[3].up(x), resident.layers[3].up(x))
    assert handle.stats()["peak"] <= layers * LAYER


@pytest.mark.parametrize("layers, crossing", [(2, 18), (9, 11), (17, 2), (18, 0)])
@pytest.mark.parametrize("order", [range(18), range(17, -1, -1)])
def test_what_fits_has_no_host_copy_and_the_rest_is_fetched_ahead_in_the_order_learnt(
    device, layers, crossing, order
):
    model, _, x = twins(lambda: Stack(18), device)
    handle, figures = offload(model, device, layers * LAYER), []
    model(x, order)
    seen, before = note_mirrored(layer.up for layer in model.layers), handle.stats()
    model.layers[order[0]].up.register_forward_pre_hook(lambda *_: figures.append(handle.stats()))
    model(x, order)
    assert (
        seen == [True] * 18
        and handle.stats()["uploaded"] - before["uploaded"] == before["pinned"] <= crossing * LAYER
    )
    # No mirror outlives the call, and the next layer's is on its way while the first layer runs.
    assert handle.stats()["on_device"] + before["pinned"] == 18 * LAYER
    assert figures[0]["on_device"] >= (layers - 1) * LAYER + 256 and {
        type(it) for it in model.parameters()
    } == {nn.Parameter}


@pytest.mark.parametrize("widths, at, most", [((3, 1, 1, 1, 1, 1, 1, 1), 3, 2), ((1, 1, 1, 3, 3), 1, 5)])
def test_small_layers_fill_the_room_only_on_the_way_to_a_large_one(device, widths, at, most):
    def layer(width):
        return nn.Sequential(*(nn.Linear(256, 256, bias=False) for _ in range(width)))

    layers, held = [layer(width) for width in widths], []
    handle = offload(model := nn.Sequential(*layers), device, blocks=layers)
    layers[at][0].register_forward_pre_hook(lambda *_: held.append(handle.stats()))
    with torch.no_grad():
        model(torch.rand(2, 256, device=device))
    assert held[0]["on_device"] == most * 256 * 256 * 4
    assert handle.stats()["uploaded"] == handle.stats()["pinned"]


@pytest.mark.filterwarnings("ignore:RNN module")
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, torch.enable_grad])
@pytest.mark.parametrize("budget", [least, lambda *_: None, lambda *_: "1GiB"])
def test_tied_changing_and_borrowed_weights(device, budget, mode):
    model, resident, x = twins(Awkward, device)
    resident.layers[3].up.weight.data = resident.layers[0].up.weight.data.T
    with mode():
        handle = offload(model, device, budget(model, device))
        for _ in range(3):
            assert torch.equal(model(x), resident(x))
    assert_same_state(model, resident)
    handle.remove(), handle.remove()
    assert_same_state(model, resident)
    assert model.head.weight is model.table.weight and vars(model).keys() == vars(resident).keys()
    assert model.layers[3].up.weight.data_ptr() == model.layers[0].up.weight.data_ptr()
    tensors = [*model.parameters(), *model.buffers()]
    assert {(type(t), t.device.type, t.is_pinned(), len(vars(t))) for t in tensors} == {
        (kind, "cpu", False, 0) for kind in (nn.Parameter, torch.Tensor)
    }
    with torch.enable_grad():
        copy.deepcopy(model).layers[0](x.cpu()).sum().backward()


def test_assigning_a_state_leaves_the_buffers_on_the_device(device):
    model = nn.Sequential(nn.BatchNorm1d(3, affine=False), nn.Linear(3, 3))
    state, _ = {name: tensor + 1 for name, tensor in model.state_dict().items()}, offload(model, device)
    model.load_state_dict(state, assign=True)
    mean = model[0].running_mean
    assert (mean.tolist(), mean.device.type) == ([1, 1, 1], device)


def test_a_model_that_was_made_in_inference_mode(device):
    with torch.inference_mode():
        model, resident, x = twins(Stack, device)
        handle = offload(model, device)
        assert torch.equal(model(x), resident(x))
        handle.remove()
        assert_same_state(model, resident)


@pytest.mark.parametrize("budget", [None, "1GiB"])
@pytest.mark.parametrize(
    "change",
    [
        lambda model, new: model.load_state_dict(new),
        lambda model, new: model.load_state_dict(
            {k: t.to(model.layers[0].up.bias) for k, t in new.items()}, assign=True
        ),
        lambda model, new: [tensor.copy_(new[name]) for name, tensor in model.state_dict().items()],
        lambda model, new: [tensor.data.copy_(new[name]) for name, tensor in model.state_dict().items()],
        lambda model, _: [weight.data.mul_(0.5) for weight in model.parameters()],
        lambda model, _: [weight[1:].T.zero_() for weight in model.parameters() if weight.dim() == 2],
        lambda model, _: [weight.__setitem__(0, 0.25) for weight in model.parameters()],
        lambda model, _: [setattr(weight, "data", weight.data / 2) for weight in model.parameters()],
    ],
)
def test_every_way_of_changing_the_weights_lasts(device, budget, change):
    model, resident, x = twins(Stack, device)
    offload(model, device, budget), model(x)
    before, new = resident(x), Stack().state_dict()
    change(model, new), change(resident, new)
    assert torch.equal(model(x), resident(x)) and not torch.equal(model(x), before)
    assert_same_state(model, resident)


def test_writes_through_a_kept_state_dict_last(device):
    model, resident, x = twins(Stack, device)
    _, state, results = offload(model, device), model.state_dict(), []
    for value in (1.0, 2.0, 3.0):
        results.append((model(x), resident(x)))
        state["layers.0.up.bias"].data.fill_(value), state["layers.7.down.bias"].numpy().fill(value)
        resident.layers[0].up.bias.fill_(value), resident.layers[7].down.bias.fill_(value)
    assert all(itertools.starmap(torch.equal, results))


def test_it_looks_like_a_model_on_the_device_and_saves_as_one_on_the_host(device):
    model, resident, x = twins(Stack, device)
    handle = offload(model, device)
    ours, theirs = (
        [(p.device, p.dtype, p.shape, p.requires_grad, p.is_cuda, len(p)) for p in m.parameters()]
        for m in (model, resident)
    )
    assert ours == theirs
    torch.save([model.state_dict()["layers.0.up.bias"], model.layers[1].up.bias], file := io.BytesIO())
    assert file.tell() < 3000 and handle.stats()["uploaded"] == 0
    bias, parameter = torch.load(io.BytesIO(file.getvalue()))
    assert torch.equal(bias, resident.layers[0].up.bias.cpu()) and type(parameter) is nn.Parameter
    assert torch.equal(model.to(device)(x), resident(x))


def test_mistakes_are_refused_and_change_nothing(device):
    model, resident, x = twins(Stack, device)
    assert least(model, device) == LAYER
    for budget in (LAYER - 1, -1, "lots"):
        with pytest.raises(ValueError, match="budget"):
            offload(model, device, budget)
    with pytest.raises(ValueError, match="no values"):
        offload(nn.Linear(2, 2, device="meta"), device)
    with pytest.raises(ValueError, match="Conv2d"):
        offload(model, device, blocks=[nn.Conv2d])
    with pytest.raises(TypeError, match="a list of modules"):
        offload([model, 3], device)
    with pytest.raises(ValueError, match="cannot be streamed: running_mean, running_var"):
        offload(nn.BatchNorm1d(1000), device, 8000)
    assert {each.device.type for each in model.parameters()} == {"cpu"}
    assert offload(model, device).stats()["budget"] == 2 * LAYER
    with pytest.raises(ValueError, match="already"):
        offload(model, device)
    assert torch.equal(model(x), resident(x))
    whole = (
        torch.cuda.mem_get_info()[1]
        if device == "cuda"
        else pinpool.Pool("100%", pinned=False).stats()["limit"]
    )
    assert offload(nn.ReLU(), device, "60%").stats()["budget"] == pytest.approx(0.6 * whole, 1e-3)


def test_a_layer_is_whole_whatever_small_lists_it_holds_unless_it_is_named_or_cannot_fit(device):
    def make():
        model = Stack()
        for layer in model.layers:
            layer.down = nn.Sequential(layer.down, nn.ReLU(), nn.Linear(WIDTH, WIDTH))
        return model

    for options, budget in [({}, 3), ({"blocks": [nn.Linear]}, 1), ({"budget": LAYER}, 1)]:
        model, resident, x = twins(make, device)
        handle, seen = offload(model, device, **options), note_mirrored(it.up for it in model.layers)
        assert torch.equal(model(x), resident(x)) and all(seen) and handle.stats()["peak"] == budget * LAYER


@pytest.mark.parametrize("sizes", [(8, 8), (12, 6)])
def test_the_part_that_runs_most_gets_the_room(device, sizes):
    (once, once_resident, x), (often, resident, _) = (twins(lambda n=n: Stack(n), device) for n in sizes)
    handle = offload([once, often], device, 10 * LAYER)
    for _ in range(3):
        assert torch.equal(once(x), once_resident(x))
        for _ in range(20):
            before = handle.stats()["uploaded"]
            assert torch.equal(often(x), resident(x))
        assert handle.stats()["uploaded"] == before and handle.stats()["peak"] <= 10 * LAYER


def test_an_error_in_the_model_several_models_and_several_threads(device):
    pairs = [twins(lambda count=count: Stack(count), device) for count in (5, 6)]
    handles = [offload(model, device) for model, _, _ in pairs]
    with pytest.raises(RuntimeError, match="shapes"):
        pairs[0][0](torch.rand(2, 3, device=device))
    is_right = lambda pair: torch.equal(pair[0](pair[2]), pair[1](pair[2]))  # noqa: E731
    assert all(ThreadPoolExecutor(4).map(is_right, pairs * 20))
    assert [handle.stats()["peak"] for handle in handles] == [2 * LAYER] * 2


def test_a_model_may_run_its_layers_on_threads_of_its_own(device):
    class Wide(Stack):
        def forward(self, x):
            return sum(ThreadPoolExecutor(3).map(lambda layer: layer(x), self.layers, timeout=20))

    model, resident, x = twins(Wide, device)
    handle = offload(model, device)
    assert torch.equal(model(x), resident(x)) and handle.stats()["peak"] <= 2 * LAYER


def interruptions(work, stride):
    """Runs the work again and again, with Ctrl-C at a later call each time, until it gets through."""
    # Python only prints what the first two raise, and the others are the tests' own.
    unraisable = ("__del__", "<genexpr>", "_remove", "remove", "interruptions")

    def press(frame, event, _):
        file, name = frame.f_code.co_filename, frame.f_code.co_name
        is_ours = not any(map(file.__contains__, ("_dynamo", "offloading.py", "weakref", "_weakrefset")))
        if is_ours and (name not in unraisable or "pinpool" in file and name == "remove"):
            if event in ("call", "c_return") and next(calls) == at:
                raise KeyboardInterrupt

    for at in itertools.count(0, stride):
        calls = itertools.count()
        sys.setprofile(press)
        try:
            work()
        except KeyboardInterrupt:
            pass
        finally:
            sys.setprofile(None)
        if next(calls) <= at:
            return
        yield at


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_ctrl_c_at_any_call_leaves_the_model_whole(device):
    model, resident, x = twins(lambda: Stack(3), device)
    handle = offload(model, device)
    for at in interruptions(lambda: model(x), 3):
        assert not any(map(is_mirrored, model.parameters())) and handle.stats()["on_device"] == 0, at
        assert device == "cpu" or torch.cuda.current_stream() == torch.cuda.default_stream(), at
        new = Stack(3).state_dict()
        model.load_state_dict(new), resident.load_state_dict(new)
        assert torch.equal(model(x), resident(x)) and not torch.is_grad_enabled(), at
    assert at > 200


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_after_ctrl_c_in_remove_another_call_finishes_it(device):
    def start():
        model, resident, _ = twins(lambda: Stack(3), device)
        return model, resident, offload(model, device)

    model, resident, handle = start()
    for at in interruptions(lambda: handle.remove(), 23):  # noqa: B023
        handle.remove(), assert_same_state(model, resident)
        assert all(it.is_cpu and it.untyped_storage().resizable() for it in model.parameters()), at
        assert vars(model).keys() == vars(resident).keys() and offload(model, device).remove() is None
        model, resident, handle = start()
    assert at > 200


@pytest.mark.filterwarnings("ignore")
def test_pytorchs_own_transformer_with_padding(device):
    model, resident, x = twins(lambda: nn.Transformer(WIDTH, 2, 3, 1, 8, batch_first=True).eval(), device)
    handle, padding = offload(model, device, least(model, device)), torch.arange(5, device=device)[None] > 2
    ours, theirs = (each(x[None], x[None], src_key_padding_mask=padding) for each in (model, resident))
    assert torch.equal(ours, theirs) and handle.stats()["peak"] <= handle.stats()["budget"]


@pytest.mark.parametrize("is_enabled", [True, False])
def test_no_weights_linger_in_autocast(device, is_enabled):
    """A layer may turn it on by itself, and the cache then lasts as long as the outer block."""
    model, _, x = twins(Stack, device)
    _, caches = offload(model, device), []
    model.layers[0].up.register_forward_hook(lambda *_: caches.append(torch.is_autocast_cache_enabled()))
    with torch.autocast(device, enabled=is_enabled):
        model(x)
        assert caches == [False] and torch.is_autocast_cache_enabled()
    torch.set_autocast_enabled(device, is_enabled)
    try:
        model(x)
    finally:
        torch.set_autocast_enabled(device, False), torch.clear_autocast_cache()
    assert caches[1:] == [not is_enabled]


def test_dropping_the_model_frees_its_memory_without_the_collector(device):
    gc.collect(), gc.disable()
    try:
        model, _, x = twins(Stack, device)
        before = pinpool.stats()["models"]
        handle = offload(model, device, 3 * LAYER)
        model(x), model.layers[0](x)
        assert pinpool.stats()["models"] != before
        weights = [weakref.ref(each.untyped_storage()) for each in model.parameters()]
        del model
        assert pinpool.stats()["models"] == before and not any(each() is not None for each in weights)
        assert handle.stats()["pinned"] == 0 and handle.remove() is None
    finally:
        gc.enable()


@needs_fork
def test_a_forked_child_may_collect_a_dropped_model(device):
    program = """
        import gc, sys, warnings, torch, pinpool.torch
        warnings.simplefilter("ignore"), gc.disable()
        layers = torch.nn.ModuleList(torch.nn.Linear(256, 256) for _ in range(4))
        pinpool.torch.offload(layers, sys.argv[1]), layers[0](torch.ones(256, device=sys.argv[1]))
        layers.__dict__["cycle"] = layers
        del layers
        loader = torch.utils.data.DataLoader(range(2), num_workers=1, collate_fn=lambda _: gc.collect())
        print(next(iter(loader)) > 0)
    """
    assert run(program, device) == "True"


def test_neither_many_orders_nor_many_layers_cost_more_than_their_share(monkeypatch):
    # On a slow machine, the progress bar would show for only one of the two sizes.
    monkeypatch.setattr("pinpool._offload.housing._LONG", 0)
    model, x, draw = Stack(40, 8), torch.ones(8), random.Random(0)
    handle = offload(model, "cpu")
    for _ in range(300):
        model(x, draw.choices(range(40), k=10))
    assert len(handle._arrangement.streamer().orders[False].learnt) < 1000

    def calls_for(count):
        model, calls = nn.Sequential(*(nn.Linear(8, 8) for _ in range(count))), itertools.count()
        sys.setprofile(lambda *_: next(calls))
        offload(model, "cpu", count * 300)
        with torch.enable_grad():
            model(x).sum().backward()
        sys.setprofile(None)
        return next(calls)

    assert calls_for(1000) < 11 * calls_for(100)


@needs_gpu
def test_a_model_that_has_trained_on_the_gpu_leaves_it():
    model, x = Stack(4, 1024).cuda(), torch.rand(2, 1024, device="cuda")
    with torch.enable_grad():
        model(x).sum().backward()
    expected, before = model(x), torch.cuda.memory_allocated()
    handle = offload(model)
    assert before - torch.cuda.memory_allocated() >= 16 << 22 and torch.equal(model(x), expected)
    handle.remove()
    assert {tensor.device.type for each in model.parameters() for tensor in (each, each.grad)} == {"cpu"}


@needs_gpu
def test_the_gpu_holds_only_the_budget_and_slow_streams_get_the_right_weights():
    model, resident, _ = twins(lambda: Stack(6, 2048), "cuda")
    x, streams, draw = (
        torch.rand(4, 2048, device="cuda"),
        [torch.cuda.Stream() for _ in range(2)],
        random.Random(0),
    )
    orders = [draw.choices(range(6), k=6) for _ in range(12)]
    expected = [resident(x, order) for order in orders]
    for stream in streams:
        with torch.cuda.stream(stream):
            resident(x)
    before = torch.cuda.synchronize() or torch.cuda.reset_peak_memory_stats() or torch.cuda.memory_allocated()
    handle, results = offload(model), []
    for layer in model.layers:
        layer.up.register_forward_pre_hook(lambda *_: torch.cuda._sleep(draw.choice([1, 5_000_000])))
    for turn, order in enumerate(orders):
        with torch.cuda.stream(streams[turn // 2 % 2]):
            results.append(model(x, order))
            # This takes any memory that was freed while its upload still runs.
            torch.full((8 << 20,), 7.0, device="cuda") if turn > 7 else None
        if turn == 7:
            assert torch.cuda.max_memory_allocated() - before < handle.stats()["budget"] + (5 << 20)
    model.load_state_dict(Stack(6, 2048).state_dict()), torch.cuda.synchronize()
    assert all(map(torch.equal, results, expected)) and model.state_dict()["layers.0.up.bias"].is_pinned()


@needs_gpu
def test_a_graph_reads_the_weights_at_home():
    model, resident, x = twins(Stack, "cuda")
    offload(model), model(x)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = model(x)
    model.layers[2].up.weight.mul_(2), resident.layers[2].up.weight.mul_(2), model(x), graph.replay()
    assert torch.equal(result, resident(x))


@needs_gpu
def test_large_weights_are_loaded_and_read_under_install():
    program = """
        import torch, pinpool.torch
        pinpool.torch.install(), torch.set_grad_enabled(False)
        make = lambda: torch.nn.Sequential(*(torch.nn.Linear(2048, 2048) for _ in range(4)))
        model, other, x = make(), make(), torch.rand(2048).cuda()
        pinpool.torch.offload(model), model.load_state_dict(other.state_dict())
        print(torch.equal(model[1].weight.cpu(), other[1].weight), torch.equal(model(x), other.cuda()(x)))
    """
    assert run(program) == "True True"
