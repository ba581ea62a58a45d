"""`offload` of weights that are packed, or in ordinary memory."""

import copy
import gc
import io
import weakref
from concurrent.futures import ThreadPoolExecutor

import pinpool
import pytest

torch = pytest.importorskip("torch")

from conftest import DRIVER, HERE, needs_gpu, run  # noqa: E402
from offloading import (  # noqa: E402
    LAYER,
    WIDTH,
    Awkward,
    Stack,
    assert_same_state,
    housing_of,
    note_mirrored,
    twins,
)
from offloading import late_link as late_link  # noqa: E402
from pinpool._offload import housing, stores  # noqa: E402
from pinpool._pools import owner  # noqa: E402
from pinpool._pytorch import private  # noqa: E402
from pinpool.torch import offload  # noqa: E402
from test_offload import interruptions  # noqa: E402
from test_offload_libraries import bitsandbytes_4, gguf, layerwise_casting, quanto, torchao_int8  # noqa: E402
from test_offload_training import WAYS, adapt, train  # noqa: E402
from torch import nn  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore")
REFUSAL = "packed or not pinned" if private.has("shut_storage") else "Storage that is invalid"
STOWED = pytest.mark.parametrize(
    "options", [{"pack": True}, {"host_budget": 0}], ids=["packed", "not pinned"]
)


def pickled(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize(
    "dtype, share", [(torch.bfloat16, 0.69), (torch.float16, 0.87), (torch.float32, 0.85)], ids=str
)
def test_packed_weights_take_less_and_give_the_same_bits(device, dtype, share):
    model, resident, x = twins(lambda: Stack(4, 128).to(dtype), device)
    handle, x = offload(model, device, pack=True), torch.rand(5, 128, dtype=dtype, device=device)
    seen, size = note_mirrored(it.up for it in model.layers), sum(it.nbytes for it in model.parameters())
    assert all(torch.equal(model(x), resident(x)) for _ in range(2)) and seen == [True] * 8
    assert 0.6 * size < handle.stats()["pinned"] < share * size and handle.stats()["peak"] == size // 2
    handle.remove(), assert_same_state(model, resident)
    assert {type(it) for it in model.parameters()} == {nn.Parameter}


def test_what_would_not_gain_and_what_is_read_in_place_stay_plain(device):
    def make():
        model = nn.Sequential(nn.Embedding(8192, WIDTH), Stack(3))
        for each in model[1].layers[1].parameters():
            each.view(torch.int32).random_()
        return model

    model, resident, _ = twins(make, device)
    offload(model, device, pack=True)
    watched = [model[0], *(it.up for it in model[1].layers)]
    assert [type(it.weight) is nn.Parameter for it in watched] == [True, False, True, False]
    ours, theirs = (each(torch.arange(5, device=device)).view(torch.int32) for each in (model, resident))
    assert torch.equal(ours, theirs)


@pytest.mark.parametrize(
    "pack, budget, layers", [(False, 0, 0), (False, 3.9, 3), (True, 3.5, 4), (False, 9, 8)]
)
def test_no_more_is_pinned_than_the_host_budget(device, pack, budget, layers):
    model, resident, x = twins(Stack, device)
    handle = offload(model, device, host_budget=int(budget * LAYER), pack=pack)
    seen, pinned = note_mirrored(it.up for it in model.layers), handle.stats()["pinned"]
    assert all(torch.equal(model(x), resident(x)) for _ in range(2)) and seen == [True] * 16
    assert handle.stats()["pinned"] == pinned <= budget * LAYER
    assert pinned == pytest.approx(layers * LAYER * (0.84 if pack else 1), rel=0.02)


def test_a_host_budget_that_is_no_size_is_refused():
    with pytest.raises(ValueError, match="host_budget 'lots'"):
        offload(Stack(), "cpu", host_budget="lots")


@STOWED
def test_an_awkward_model(device, options):
    model, resident, x = twins(Awkward, device)
    offload(model, device, **options)
    assert all(torch.equal(model(x), resident(x)) for _ in range(3))
    assert_same_state(model, resident)


@STOWED
def test_looking_at_weights_leaves_them_stowed(device, options):
    model, resident, x = twins(Stack, device)
    pinned = (handle := offload(model, device, **options)).stats()["pinned"]
    model.to(device).float().requires_grad_(False).eval().zero_grad()
    looks = lambda it: (it.shape, it.dtype, it.device, it.numel(), it.data.stride(), len(it.detach()))  # noqa: E731
    assert list(map(looks, model.parameters())) == list(map(looks, resident.parameters()))
    assert handle.stats()["pinned"] == pinned and torch.equal(model(x), resident(x))


@STOWED
def test_a_use_outside_makes_a_layer_plain_until_it_stops(device, options):
    model, resident, x = twins(Stack, device)
    handle = offload(model, device, **options)
    pinned, trips = handle.stats()["pinned"], 0
    for _ in range(12):
        trips += type(model.layers[2].up.weight) is not nn.Parameter
        [each.layers[2].up.weight.mul_(0.5) for each in (model, resident)]
        assert pinned < housing_of(handle).pinned() <= pinned + LAYER and torch.equal(model(x), resident(x))
    assert trips == (3 if "pack" in options else 12)
    assert all(torch.equal(model(x), resident(x)) for _ in range(64)) and handle.stats()["pinned"] == pinned


@pytest.mark.parametrize("work", [lambda it: it.sum(), lambda it: it.neg_(), lambda it: it.data.cpu()])
def test_going_through_every_weight_pins_one_layer_at_a_time(device, work):
    model, resident, x = twins(Stack, device)
    handle = offload(model, device, host_budget=2 * LAYER)
    for ours, theirs in zip(model.parameters(), resident.parameters(), strict=True):
        assert torch.equal(work(ours), work(theirs)) and housing_of(handle).pinned() <= 3 * LAYER
    assert torch.equal(model(x), resident(x)) and handle.stats()["pinned"] == 2 * LAYER


def test_a_conversion_keeps_to_the_host_budget(device, monkeypatch):
    model, resident, x = twins(Stack, device)
    handle, most, pin = offload(model, device, host_budget=2 * LAYER), [], stores.Store.pin
    homes = housing_of(handle)
    monkeypatch.setattr(stores.Store, "pin", lambda *both: (pin(*both), most.append(homes.pinned())))
    assert torch.equal(model.half()(x.half()), resident.half()(x.half())) and max(most) <= 3 * LAYER


@pytest.mark.parametrize("options", [{"pack": True}, {"host_budget": 0}, {"host_budget": LAYER}], ids=str)
def test_an_address_that_the_program_has_taken_lasts(device, options):
    model, _, x = twins(Stack, device)
    handle, weights = offload(model, device, **options), [it.up.weight for it in model.layers]
    addresses = [weights[0].data_ptr(), weights[1].t().data_ptr(), weights[2].data_ptr()]
    pinned, array = handle.stats()["pinned"], model.layers[3].state_dict()["up.bias"].numpy()
    [(weights[5].sum(), model(x)) for _ in range(3)], array.fill(3)
    assert [it.data_ptr() for it in weights[:3]] == addresses and model.layers[3].up.bias.mean() == 3
    del array
    assert all(model(x) is not None for _ in range(70)) and handle.stats()["pinned"] < pinned + 999


def test_the_storage_of_a_view_that_has_gone_is_refused_once_it_is_packed_again(device):
    model, _, x = twins(Stack, device)
    offload(model, device, pack=True)
    storage = model.state_dict()["layers.0.up.weight"].untyped_storage()
    model(x)
    with pytest.raises(RuntimeError, match=REFUSAL):
        storage.clone()


@STOWED
def test_a_view_from_a_layers_call_that_replaces_an_earlier_one(device, options):
    model, resident, x = twins(Stack, device)
    offload(model, device, **options)
    kept = [model.layers[1].up.weight.detach()]
    model.layers[1].up.register_forward_hook(lambda it, *_: kept.__setitem__(0, it.weight.detach()))
    model(x)
    assert torch.equal(kept[0], resident.layers[1].up.weight)


def test_a_view_that_another_thread_takes_while_its_layer_is_packed(device, monkeypatch):
    model, resident, x = twins(Stack, device)
    offload(model, device, pack=True)
    weight, views, synchronize = model.layers[1].up.weight, [], stores.synchronize
    weight.sum()

    def meanwhile(device):
        with ThreadPoolExecutor(1) as thread:
            views.append(thread.submit(getattr, weight, "data").result()), synchronize(device)

    monkeypatch.setattr(stores, "synchronize", meanwhile)
    model(x)
    assert torch.equal(views[0], resident.layers[1].up.weight)


def test_loading_while_the_state_dict_is_kept_pins_nothing(device):
    model, resident, x = twins(Stack, device)
    handle, new = offload(model, device, host_budget=0), Stack(5).state_dict()
    states = [each.state_dict() for each in (model, resident)]
    model.load_state_dict(states[0] | new), resident.load_state_dict(states[1] | new)
    assert housing_of(handle).pinned() == 0 and torch.equal(model(x), resident(x))


def test_two_ranks_share_a_model_of_which_one_pins_nothing(tmp_path):
    program = """
        import sys, torch, torch.distributed as dist
        from offloading import LAYER, WIDTH, Stack
        from pinpool.torch import offload

        rank = int(sys.argv[1])
        dist.init_process_group("gloo", f"file://{sys.argv[2]}", rank=rank, world_size=2)
        first, model = ((torch.manual_seed(seed), Stack().requires_grad_(False))[1] for seed in (0, rank))
        if rank:
            homes, most = offload(model, "cpu", host_budget=0)._arrangement.streamer().housing, []
            make_plain = homes.make_plain
            homes.make_plain = lambda *all: (make_plain(*all), most.append(homes.pinned()))
        # It is the way of DDP's constructor, with smaller buckets.
        dist._broadcast_coalesced(dist.group.WORLD, [it.detach() for it in model.parameters()], LAYER, 0)
        assert not rank or max(most) == LAYER
        x = torch.ones(WIDTH)
        assert torch.equal(model(x), first(x))
        dist.all_reduce(model.layers[2].up.weight), dist.broadcast(model.layers[3].up.weight, 1)
        first.layers[2].up.weight *= 2
        model.scale = torch.nn.Parameter(torch.ones(()))
        assert torch.equal(torch.nn.parallel.DistributedDataParallel(model)(x), first(x))
        dist.destroy_process_group()
    """
    with ThreadPoolExecutor(2) as threads:
        list(threads.map(lambda rank: run(program, rank, tmp_path / "meeting", env=HERE), range(2)))


@STOWED
def test_a_use_that_no_guard_sees_is_refused(device, options):
    model, resident, _ = twins(Stack, device)
    offload(model, device, **options)
    with pytest.raises(RuntimeError, match=REFUSAL), torch._C.DisableTorchFunction():
        model.layers[0].up.weight.sum()
    assert_same_state(model, resident)


@STOWED
def test_copies_pickles_and_weights_that_outlive_the_model(device, options):
    model, resident, x = twins(Stack, device)
    for make in (copy.deepcopy, pickled):
        handle = offload(model, device, **options)
        other = make(model)
        assert {type(it) for it in other.parameters()} == {nn.Parameter} and torch.equal(
            other(x), resident(x)
        )
        handle.remove()
    gc.collect()
    before = pinpool.stats()["models"]["reserved"]
    offload(model, device, **options), model(x)
    kept, view, gone = (
        model.layers[3].up.weight,
        model.layers[4].up.bias.detach(),
        weakref.ref(model.layers[0].up.weight),
    )
    del model, other
    assert gone() is None and torch.equal(kept, resident.layers[3].up.weight)
    assert torch.equal(view, resident.layers[4].up.bias)
    del kept, view
    assert pinpool.stats()["models"]["reserved"] == before


@STOWED
@pytest.mark.parametrize("way", WAYS)
def test_fine_tuning_learns_the_same_bits_and_makes_nothing_plain(device, options, way, monkeypatch):
    model, resident, x = twins(Stack, device)
    adapt(model, "cpu"), adapt(resident, device)
    handle = offload(model, device, **options)
    pinned, pin = set(), stores.Store.pin
    monkeypatch.setattr(stores.Store, "pin", lambda *both: (pin(*both), pinned.add(both[0])))
    train(model, x, WAYS[way]), train(resident, x, WAYS[way])
    assert len(pinned) == (way == "custom function")
    passes = 6 * {"twice": 4, "all recomputed at once": 3}.get(way, 2)
    assert handle.stats()["uploaded"] <= 1.1 * passes * 8 * LAYER
    assert_same_state(model, resident)


@STOWED
def test_gradients_of_a_side_branch_of_gradients_and_of_weights(device, options):
    def of_a_side_branch(model):
        inner = []
        with model.layers[3].down.register_forward_hook(lambda *call: inner.append(call[2])):
            model(x)
        return torch.autograd.grad(inner[0].sum(), x)

    def of_gradients(model):
        (slope,) = torch.autograd.grad(model(x).square().sum(), x, create_graph=True)
        return torch.autograd.grad(slope.sum(), x)

    def of_weights(model):
        train(model.requires_grad_(), x.detach())
        return list(model.parameters())

    for find in (of_a_side_branch, of_gradients, of_weights):
        model, resident, x = twins(lambda: Stack(5).requires_grad_(False), device)
        offload(model, device, **options), x.requires_grad_()
        with torch.enable_grad():
            assert all(map(torch.equal, find(model), find(resident)))


@pytest.mark.parametrize("quantize", [torchao_int8, quanto, bitsandbytes_4, gguf, layerwise_casting])
def test_quantized_weights_stay_unpinned(device, quantize):
    def make():
        quantize(model := Stack(4, 512).eval())
        return model

    model, resident, _ = twins(make, device)
    handle, x = offload(model, device, host_budget=0), torch.rand(5, 512, device=device)
    assert all(torch.equal(model(x), resident(x)) for _ in range(2)) and handle.stats()["pinned"] == 0
    assert list(model.state_dict()) == list(resident.state_dict())
    assert housing_of(handle).pinned() == 0 or quantize is quanto
    assert torch.equal(model.to(device)(x), resident(x)) and handle.stats()["pinned"] == 0
    handle.remove()
    assert torch.equal(model.to(device)(x), resident(x))


@STOWED
def test_compilers_and_pytorchs_fused_paths(device, options):
    model, resident, x = twins(Stack, device)
    pinned = (handle := offload(model, device, **options)).stats()["pinned"]
    assert torch.equal(torch.compile(model, backend="eager")(x), resident(x))
    assert handle.stats()["pinned"] == pinned
    assert torch.equal(*(torch.func.grad(lambda x, it=it: it(x).sum())(x) for it in (model, resident)))
    assert torch.equal(torch.export.export(model, (x,)).module()(x), resident(x))

    model, resident, x = twins(lambda: nn.Transformer(WIDTH, 2, 3, 1, 8, batch_first=True).eval(), device)
    offload(model, device, **options)
    padding = torch.arange(5, device=device)[None] > 2
    assert torch.equal(*(each(x[None], x[None], src_key_padding_mask=padding) for each in (model, resident)))


@needs_gpu
@STOWED
def test_a_cuda_graph(options):
    model, resident, x = twins(Stack, "cuda")
    offload(model, "cuda", **options), model(x), resident(x)
    # The first graph has only a weight that is plain for now, and the second follows a fetch ahead.
    (weight := model.layers[5].up.weight).neg()
    with torch.cuda.graph(first := torch.cuda.CUDAGraph()):
        negated = weight.neg()
    model(x), model(x), first.replay(), model.layers[0](x), model.layers[1](x)
    assert torch.equal(negated, -resident.layers[5].up.weight)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = model(x)
    model(x), model(x), x.mul_(2), graph.replay()
    assert torch.equal(result, resident(x))


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@STOWED
def test_ctrl_c_at_any_call_leaves_the_model_whole(device, options):
    def work():
        model(x), model.layers[1].up.bias.sum()

    model, resident, x = twins(lambda: Stack(3), device)
    offload(model, device, **options)
    for at in interruptions(work, 41):
        assert torch.equal(model(x), resident(x)), at
    assert at > 1000
    assert_same_state(model, resident)


def test_tables_and_experts_stream_when_they_cannot_be_pinned(device):
    def make():
        holder = nn.Module()
        holder.experts = Stack(4).layers
        holder.forward = lambda x: holder.experts[1](x) + holder.experts[3](x)
        return nn.Sequential(nn.Embedding(8192, WIDTH), holder)

    model, resident, _ = twins(make, device)
    handle, tokens = offload(model, device, host_budget=LAYER), torch.arange(2, device=device)
    for _ in range(3):
        assert torch.equal(model(tokens), resident(tokens)) and handle.stats()["pinned"] == LAYER


def test_when_the_driver_refuses_it_goes_on_with_what_it_was_given(device, monkeypatch):
    class Stingy:
        def __init__(self, pool):
            self.pool, self.trim = pool, pool.trim

        def allocate(self, size, timeout):
            if self.pool.stats()["leased"] - before + size > 5 * LAYER:
                raise MemoryError
            return self.pool.allocate(size, timeout)

    model, resident, x = twins(Stack, device)
    gc.collect()
    before = (real := owner.pool)("models", x.device.index).stats()["leased"]
    monkeypatch.setattr(
        owner, "pool", lambda use, *index: (Stingy if use == "models" else lambda it: it)(real(use, *index))
    )
    handle = offload(model, device)
    assert torch.equal(model(x), resident(x)) and 2 * LAYER <= handle.stats()["pinned"] < 5 * LAYER
    assert all(map(torch.equal, model.parameters(), resident.parameters()))


def test_a_long_set_up_shows_its_progress(capsys, monkeypatch):
    offload(Stack(), "cpu")
    assert capsys.readouterr().err == ""
    monkeypatch.setattr(housing, "_LONG", 0)
    offload(Stack(), "cpu")
    assert "offloading: 100%" in capsys.readouterr().err


@pytest.mark.skipif(not hasattr(DRIVER, "sim_control"), reason="a real driver cannot be made to refuse")
def test_a_refusal_by_the_driver_is_a_memory_error():
    program = """
        import pytest
        from conftest import DRIVER
        from pinpool import _native
        from pinpool._pools import owner

        pool = owner.pool("models", 0)
        for name in ("cuMemHostRegister_v2", "cuMemAllocHost_v2"):
            DRIVER.sim_control(f"fail {name} 2 0 1000".encode())
        pytest.raises(MemoryError, pool.allocate, 1 << 20, None)
        pytest.raises(MemoryError, _native.Packed, 4096, 1 << 20, pool, (0, 0))
    """
    run(program, env=HERE)
