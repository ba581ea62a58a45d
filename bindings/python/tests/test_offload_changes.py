"""Whatever a program does to an offloaded model, it gets the resident model's result."""

import copy
import ctypes
import functools
import io
import pickle
import tempfile
from concurrent.futures import ThreadPoolExecutor

import pytest

torch = pytest.importorskip("torch")

from conftest import needs_gpu  # noqa: E402
from offloading import (  # noqa: E402
    BUDGETS,
    LAYER,
    WIDTH,
    Binary,
    LateLink,
    Layer,
    Stack,
    assert_same_state,
    note_mirrored,
    twins,
)
from offloading import late_link as late_link  # noqa: E402
from offloading import one_thread as one_thread  # noqa: E402
from pinpool.torch import offload  # noqa: E402
from torch import nn  # noqa: E402
from torch.nn.utils import parametrize  # noqa: E402
from torch.utils.dlpack import to_dlpack  # noqa: E402

PROGRAMS = []


def program(change):
    PROGRAMS.append(change)
    return change


def weight(model, number=1):
    return model.layers[number].up.weight


def inside(model, number, work):
    """Has a layer do this in the middle of each of its calls."""
    model.layers[number].down.register_forward_pre_hook(lambda *_: (work(), None)[1])


@program
def collective(model):
    if not torch.distributed.is_initialized():
        backend = "cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "gloo"
        store = torch.distributed.FileStore(f"{tempfile.mkdtemp()}/store", 1)
        torch.distributed.init_process_group(backend, store=store, rank=0, world_size=1)
    [torch.distributed.all_gather([each.data], each * 2) for each in model.parameters()]


@program
def fused_step(model):
    for each in model.parameters():
        each.grad = torch.ones_like(each)
    torch.optim.SGD(model.parameters(), 0.01, fused=True).step()


@program
def dlpack(model):
    torch.from_dlpack(weight(model).detach()).mul_(2)


@program
def set_(model):
    weight(model).set_(weight(model) * 2)


@program
def merge(model):
    parametrize.register_parametrization(model.layers[1].up, "weight", nn.Tanh())
    parametrize.remove_parametrizations(model.layers[1].up, "weight")


@program
def turn_an_alias(model):
    weight(model).detach().t_(), weight(model, 2).t_()


@program
def storage(model):
    weight(model).untyped_storage().fill_(0)


@program
def tie(model):
    weight(model, 2).data = weight(model).data
    return lambda: weight(model).mul_(2)


@program
def flat_vector(model):
    nn.utils.vector_to_parameters(
        flat := nn.utils.parameters_to_vector(model.parameters()), model.parameters()
    )
    return lambda: flat.mul_(0.5)


@program
def view_kept_from_a_call(model):
    kept = []
    inside(model, 1, lambda: kept or kept.append(weight(model).detach().t()))
    model.layers[1].register_forward_hook(lambda _, __, out: out @ kept[0])
    return lambda: model.load_state_dict({name: it * 0.5 for name, it in model.state_dict().items()})


@program
def exports_kept_from_a_call(model):
    kept, is_on_host = [], weight(model).is_cpu
    inside(model, 1, lambda: kept or kept.append(torch.from_dlpack(weight(model).detach())))
    inside(
        model,
        2,
        lambda: kept[1:] or is_on_host and kept.append(torch.from_numpy(weight(model, 2).numpy(force=True))),
    )
    model.layers[3].register_forward_hook(lambda _, __, out: out @ sum(kept))
    return lambda: [each.mul_(2) for each in kept]


@program
def capsule_kept_from_a_call(model):
    kept = []
    inside(model, 1, lambda: kept or kept.append(torch.from_dlpack(torch.to_dlpack(weight(model).detach()))))
    model.layers[3].register_forward_hook(lambda _, __, out: out @ kept[0])
    return lambda: kept[0].mul_(2)


@program
def capsule_from_a_name_that_was_imported_earlier(model):
    kept = []
    inside(model, 1, lambda: kept or kept.append(torch.from_dlpack(to_dlpack(weight(model).detach()))))
    model.layers[3].register_forward_hook(lambda _, __, out: out @ kept[0])
    return lambda: kept[0].mul_(2)


@program
def own_layer_through_an_export(model):
    exported = torch.from_dlpack(to_dlpack(model.layers[1].down.weight))
    inside(model, 1, lambda: exported.mul_(0.5))


def at(address, like):
    """A tensor of which nothing but the number tells."""
    storage = torch._C._construct_storage_from_data_pointer(address, like.device, like.nbytes)
    return torch.empty(0, device=like.device).set_(storage).view(like.shape)


def address_kept_from_a_call(take, model):
    kept, own = [], model.layers[1].down.weight
    inside(model, 1, lambda: kept or kept.append(ctypes.c_void_p(take(own))))
    inside(model, 1, lambda: at(kept[0].value, own).mul_(0.9))
    model.layers[3].register_forward_hook(lambda _, __, out: out @ at(kept[0].value, own))


@program
def tensors_address_kept_from_a_call(model):
    address_kept_from_a_call(lambda it: it.data_ptr(), model)


@program
def storages_address_kept_from_a_call(model):
    address_kept_from_a_call(lambda it: it.untyped_storage().data_ptr(), model)


@program
def layers_through_earlier_addresses(model):
    weights = model.layers[1].down.weight, weight(model, 2)
    table = torch.tensor([it.data_ptr() for it in weights])
    inside(model, 1, lambda: [at(*pair).mul_(0.5) for pair in zip(table.tolist(), weights, strict=True)])


@program
def running_statistics(model):
    up, down = model.layers[1].up, model.layers[1].down
    down.bias.abs_()
    down.register_forward_pre_hook(
        lambda _, x: nn.functional.batch_norm(x[0], up.bias.data, down.bias.data, training=True)
    )


@program
def own_data_in_a_call(model):
    inside(model, 1, lambda: (weight(model).data.neg_(), weight(model).untyped_storage()[4:8].fill_(0)))


@program
def next_layers_data_in_a_call(model):
    inside(model, 1, lambda: weight(model, 2).data.mul_(0.9))


@program
def next_layer_through_an_old_alias(model):
    alias = weight(model, 2).data
    inside(model, 1, lambda: alias.mul_(0.9))


@program
def next_layer_through_a_state_dict(model):
    state = model.state_dict()
    inside(model, 1, lambda: state["layers.2.up.weight"].data.mul_(0.5))


@program
def own_layer_through_a_state_dict(model):
    state = model.state_dict()
    inside(model, 1, lambda: state["layers.1.down.weight"].data.mul_(0.5))


@program
def own_layer_through_a_slice_of_a_state_dict(model):
    rows = model.state_dict()["layers.1.down.weight"][:8]
    inside(model, 1, lambda: rows.mul_(0.5))


@program
def own_layer_through_an_export_of_a_state_dict(model):
    exported = torch.from_dlpack(model.state_dict()["layers.1.down.weight"])
    inside(model, 1, lambda: exported.mul_(0.5))


@program
def own_layer_read_through_a_state_dict(model):
    state, down = model.state_dict(), model.layers[1].down
    inside(model, 1, lambda: down.weight.mul_(0.5).add_(state["layers.1.down.weight"].flatten()[0].item()))


@program
def rebound_in_a_call(model):
    inside(model, 1, lambda: setattr(weight(model), "data", weight(model).data * 0.9))


@program
def rebound_and_restored_in_a_call(model):
    model.layers[1].up = Binary(WIDTH, WIDTH).to(weight(model).device)


@program
def patched_class(model):
    model.layers[1].__class__ = kind = type("Own", (Layer,), {})
    return lambda: setattr(kind, "forward", lambda self, x: self.up(x))


@program
def replaced(model):
    model.layers[1].up.weight = nn.Parameter(weight(model))
    model.layers[2].up._parameters["weight"] = nn.Parameter(weight(model, 2) * 2)
    model.layers.append(Layer().to(weight(model).device))


@program
def assigned(model):
    model.load_state_dict({name: it * 0.5 for name, it in model.named_parameters()}, assign=True)


@program
def converted(model):
    model.bfloat16().float()


@program
def moved_away_and_back(model):
    device = weight(model).device
    model.cpu().to(device)


@program
def shared_memory(model):
    model.share_memory()
    return lambda: weight(model).mul_(2)


@pytest.mark.filterwarnings("ignore:the offloaded model has outgrown")
@pytest.mark.usefixtures("one_thread")
@BUDGETS
@pytest.mark.parametrize("change", PROGRAMS)
def test_a_program_gets_the_resident_models_result(device, change, budget):
    (model, resident, x), LateLink.reads_early = twins(lambda: Stack(4), device), True
    handle = offload(model, device, budget(model, device))

    def results(model):
        first, later = model(x), (torch.manual_seed(0), change(model))[1]
        return torch.stack([first, model(x), model(x), (later and later(), model(x))[1]])

    ours, theirs = results(model), results(resident)
    assert torch.equal(ours, theirs) and (change is moved_away_and_back or not torch.equal(ours[0], ours[-1]))
    assert_same_state(model, resident), handle.remove(), assert_same_state(model, resident)


@pytest.mark.parametrize(
    "change", [set_, merge, replaced, assigned, converted, moved_away_and_back, rebound_in_a_call]
)
def test_changed_weights_stream_again_within_the_budget(device, change):
    model, _, x = twins(lambda: Stack(4), device)
    handle = offload(model, device, 2 * LAYER)
    model(x), change(model), model(x)
    seen, total = (
        note_mirrored(it.up for it in model.layers),
        sum(it.nbytes for it in set(model.parameters())),
    )
    model(x)
    assert all(seen) and handle.stats()["peak"] <= 2 * LAYER and handle.stats()["pinned"] == total


def test_a_conversion_keeps_to_the_budget_and_a_weight_streams_again_when_its_alias_dies(device):
    model, _, x = twins(Stack, device)
    handle, is_streamed = offload(model, device), lambda it: not it.untyped_storage().resizable()  # noqa: E731
    assert all(map(is_streamed, model.double().parameters())) and all(
        map(is_streamed, model.float().parameters())
    )
    state = {name: each.clone() for name, each in model.named_parameters()}
    model.load_state_dict(state, assign=True), model(x), state.clear(), model(x)
    assert (handle.stats()["pinned"], handle.stats()["budget"]) == (8 * LAYER, 2 * LAYER)


def test_what_outlives_its_model_goes_on_and_what_is_dropped_is_freed(device):
    (first, resident, x), second = twins(Stack, device), Stack()
    handle = offload([first, second], device)
    with torch.enable_grad():
        (loss := second.requires_grad_(False)(x.requires_grad_()).sum()).backward()
    layers, first, second = first.layers, None, None
    assert torch.equal(layers[0](x), resident.layers[0](x)) and handle.stats()["pinned"] == 8 * LAYER
    handle.remove()
    assert loss.grad_fn and all(it.is_cpu and it.untyped_storage().resizable() for it in layers.parameters())


@pytest.mark.filterwarnings("ignore")
def test_layers_with_their_own_way_of_being_copied(device):
    model, resident, x = twins(lambda: nn.ModuleList(nn.LSTM(WIDTH, WIDTH) for _ in range(3)), device)
    offload(model, device)
    copied, replica = copy.deepcopy(model), model[1]._replicate_for_data_parallel()
    replica.forward = lambda x: x
    assert torch.equal(copied[1](x)[0], resident[1](x)[0]) and replica(x) is x


@pytest.mark.usefixtures("one_thread")
def test_an_alias_that_is_written_between_layers_while_a_graph_lives(device):
    (model, resident, x), LateLink.reads_early = twins(Stack, device), True
    offload(model, device)

    @torch.enable_grad()
    def result(model):
        [functools.reduce(lambda x, layer: layer(x), model.layers, x) for _ in range(2)]
        _kept, aliases, out = model(x), [layer.up.weight.data for layer in model.layers], x
        for _ in range(2):
            for layer, alias in zip(model.layers, aliases, strict=True):
                out = layer(out + alias.mul_(0.9)[0])
        return out

    assert torch.equal(result(model), result(resident))


def test_a_layer_is_mirrored_again_once_its_capsule_is_dropped(device):
    model, _, x = twins(lambda: Stack(3), device)
    offload(model, device)
    seen, kept = note_mirrored(it.up for it in model.layers), to_dlpack(weight(model).data)
    model(x)
    del kept
    model(x)
    assert seen == [True, False, True, True, True, True]


@pytest.mark.parametrize("reach", [weight, lambda it: it.state_dict()["layers.1.up.weight"]])
def test_a_number_may_be_kept_in_any_form_so_its_layer_stays_at_home(device, reach):
    model, _, x = twins(lambda: Stack(3), device)
    offload(model, device)
    seen = note_mirrored(it.up for it in model.layers)
    with pytest.warns(UserWarning, match="data_ptr"):
        reach(model).data_ptr()
    model(x), model(x)
    assert seen == [True, False, True] * 2


def test_a_library_that_keeps_no_address_gets_the_mirrors(device):
    model, _, x = twins(lambda: Stack(3), device)
    offload(model, device)
    launch, addresses = eval("lambda it: it.data_ptr()", {"__name__": "triton.runtime"}), []
    model.layers[1].register_forward_pre_hook(lambda *_: addresses.append(launch(weight(model))))
    seen = note_mirrored(it.up for it in model.layers)
    model(x), model(x)
    assert all(seen) and launch(weight(model)) not in addresses
    # Another thread's launch could come after the layer's call has ended.
    inside(model, 1, lambda: addresses.append(ThreadPoolExecutor(1).submit(launch, weight(model)).result()))
    model(x)
    assert addresses[-1] == launch(weight(model))


@pytest.mark.parametrize(
    "take", [lambda it: it.data_ptr(), lambda it: torch.from_dlpack(to_dlpack(it)).data_ptr()]
)
def test_a_weight_whose_address_was_taken_does_not_move(device, take):
    first, second, x = Stack(4), Stack(4), torch.rand(WIDTH, device=device)
    offload([first, second], device, 6 * LAYER)
    addresses = lambda: [take(it) for model in (first, second) for it in model.parameters()]  # noqa: E731
    before = addresses()
    [second(x) for _ in range(40)]
    assert addresses() == before


@pytest.mark.filterwarnings("ignore")
def test_what_is_wrapped_for_the_whole_process_works_as_before():
    offload(model := Stack(), "cpu"), model(x := torch.ones(WIDTH))
    assert torch.compile(lambda it: (it + 1).numpy().sum(), backend="eager")(x) == 2 * WIDTH
    for function in (to_dlpack, torch.Tensor.numpy, torch.Tensor.data_ptr, torch.UntypedStorage.data_ptr):
        assert pickle.loads(pickle.dumps(function)) is function
    assert not hasattr(nn.UninitializedParameter(), "__cuda_array_interface__")
    assert not torch.vmap(lambda it: it * hasattr(it, "__cuda_array_interface__"))(x).any()
    with pytest.raises(RuntimeError, match="(?i)backend"):
        type("Own", (torch.distributed.ProcessGroup,), {})(0, 1).allreduce([x])


@needs_gpu
def test_a_layer_that_replays_a_graph_of_its_own():
    class Graphed(Layer):
        graph = None

        def forward(self, x):
            if not self.graph:
                self.graph, self.given = torch.cuda.CUDAGraph(), x.clone()
                super().forward(x)
                with torch.cuda.graph(self.graph):
                    self.result = super().forward(self.given)
            self.given.copy_(x), self.graph.replay()
            return self.result.clone()

    model, resident, x = twins(lambda: nn.Sequential(Layer(), Graphed(), Layer(), Layer(), Layer()), "cuda")
    offload(model)
    assert all(torch.equal(model(x), resident(x)) for _ in range(3))


def test_copies_are_models_of_their_own(device):
    model, resident, x = twins(Stack, device)
    offload(model, device), torch.save(model, file := io.BytesIO())
    shorter, deep = copy.copy(model), copy.deepcopy(model)
    shorter._modules = {"layers": model.layers[:3]}
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    assert torch.equal(shorter(x), resident(x, range(3)))
    weight(model).zero_()
    assert torch.equal(deep(x), resident(x)) and torch.equal(loaded(x), resident(x))


def test_a_change_of_memory_format_holds(device):
    model, resident, _ = twins(lambda: nn.Sequential(*(nn.Conv2d(8, 8, 3) for _ in range(4))), device)
    handle, x = offload(model, device), torch.rand(1, 8, 12, 12, device=device)
    ours, theirs = (each.to(memory_format=torch.channels_last)(x) for each in (model, resident))
    assert torch.equal(ours, theirs) and ours.stride() == theirs.stride() and handle.stats()["on_device"] == 0
