"""`offload`, beside the same model resident on the device. Every result must be equal, bit for bit."""

import copy
import io
import itertools
import random
import re
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from conftest import needs_gpu

torch = pytest.importorskip("torch")

from pinpool.torch import offload  # noqa: E402
from torch import nn  # noqa: E402

WIDTH = 64
# Python only prints what the first three raise as they are dropped, and the last is the test's own.
UNRAISABLE = ("__del__", "victims", "<genexpr>", "is_interrupted")
LAYER = 2 * 4 * (WIDTH * WIDTH + WIDTH)


class Layer(nn.Module):
    def __init__(self, width=WIDTH):
        super().__init__()
        self.up, self.down = nn.Linear(width, width), nn.Linear(width, width)

    def forward(self, x):
        return x + self.down(self.up(x).tanh())


class Stack(nn.Module):
    def __init__(self, count=8, width=WIDTH):
        super().__init__()
        self.layers = nn.ModuleList(Layer(width) for _ in range(count))

    def forward(self, x, order=None):
        for index in order or range(len(self.layers)):
            x = self.layers[index](x)
        return x


class Awkward(Stack):
    """It does with its weights all that a model might."""

    def __init__(self):
        super().__init__(4)
        self.table, self.head = nn.Embedding(50, WIDTH, max_norm=3), nn.Linear(WIDTH, 50)
        self.head.weight = self.table.weight
        self.layers[3].up.weight = nn.Parameter(self.layers[0].up.weight.data.T)
        self.scale, self.rows = nn.Parameter(torch.rand(())), nn.ParameterList(list(torch.rand(3, WIDTH)))
        self.norm, self.encoder = (
            nn.BatchNorm1d(WIDTH),
            nn.TransformerEncoderLayer(WIDTH, 2, 8, 0, batch_first=True),
        )
        self.recurrent, self.drifting = nn.LSTM(WIDTH, WIDTH), Drifting(WIDTH, WIDTH)
        self.normed = nn.utils.parametrizations.weight_norm(nn.Linear(WIDTH, WIDTH))
        self.register_buffer("calls", torch.zeros(()))
        self.encoder.eval()

    def forward(self, x):
        self.calls = self.calls + 1
        early, kept = self.layers[2].up.weight.T[:, :WIDTH], self.drifting(x)
        x = super().forward(x + self.table(torch.arange(len(x), device=self.head.weight.device)))
        x = self.encoder(self.norm(x @ early)[None])[0] * self.scale.exp() + sum(self.rows) + kept[0]
        self.recurrent.flatten_parameters()
        self.scale.data.mul_(0.5)
        return self.head(self.normed(self.recurrent(x)[0])) * self.calls


class Drifting(nn.Linear):
    def forward(self, x):
        self.weight.data.add_(1)
        return self.weight[1:]


class Scaled(torch.autograd.Function):
    forward = staticmethod(lambda _, x, scale: x * scale)
    backward = staticmethod(lambda _, slope: (slope, slope[0]))


class Binary(nn.Linear):
    def forward(self, x):
        full, self.weight.data = self.weight.data, self.weight.data.sign()
        x, self.weight.data = super().forward(x), full
        self.bias.data = self.bias.data / 2
        return x


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad():
        yield


def twins(make, device):
    """A model on the host, and its equal on the device."""
    models = [(torch.manual_seed(0), make())[1] for _ in range(2)]
    return models[0], models[1].to(device), torch.rand(5, WIDTH, device=device)


def least(model, device):
    with pytest.raises(ValueError, match="at least") as raised:
        offload(model, device, 0)
    return int(re.search(r"\d+", str(raised.value))[0])


def assert_same_state(model, resident):
    ours, theirs = model.state_dict(), resident.state_dict()
    assert list(ours) == list(theirs) and {type(tensor) for tensor in ours.values()} == {torch.Tensor}
    assert [name for name in ours if not torch.equal(ours[name].cpu(), theirs[name].cpu())] == []


@pytest.mark.parametrize("layers", [1, 2, 3, 5, 8])
def test_any_order_is_right_and_keeps_to_the_budget(device, layers):
    model, resident, x = twins(Stack, device)
    handle, draw = offload(model, device, layers * LAYER), random.Random(layers)
    for _ in range(30):
        order = draw.choice([None, draw.choices(range(8), k=draw.randint(1, 12))])
        assert torch.equal(model(x, order), resident(x, order))
    assert torch.equal(model.layers[3].up(x), resident.layers[3].up(x))
    assert handle.stats()["peak"] == layers * LAYER


@pytest.mark.parametrize("layers, crossing", [(2, 18), (9, 10.5), (17, 2), (18, 0)])
@pytest.mark.parametrize("order", [range(18), range(17, -1, -1)])
def test_what_fits_stays_and_the_rest_is_fetched_ahead_in_the_order_learnt(device, layers, crossing, order):
    model, _, x = twins(lambda: Stack(18), device)
    handle, was_there = offload(model, device, layers * LAYER), []
    for _ in range(3):
        model(x, order)
    for layer in model.layers:
        is_there = lambda layer, _: layer.up.weight._pinpool_home.block in handle._streamer.cache.copies  # noqa: E731
        layer.register_forward_pre_hook(lambda *call, is_there=is_there: was_there.append(is_there(*call)))
    before = handle.stats()["uploaded"]
    for _ in range(16):
        model(x, order)
    assert all(was_there) and handle.stats()["uploaded"] - before <= 16 * crossing * LAYER


def test_blocks_that_are_no_longer_used_make_way(device):
    model, _, x = twins(Stack, device)
    handle = offload(model, device, 4 * LAYER)
    for order in [[0, 1, 2, 3]] * 3 + [[4, 5, 6, 7]] * 4:
        before = handle.stats()["uploaded"]
        model(x, order)
    assert handle.stats()["uploaded"] == before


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
    assert model.head.weight is model.table.weight and not any("forward" in vars(m) for m in model.modules())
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
    assert (mean.tolist(), mean.device.type) == ([1, 1, 1], device) and mean is not state["0.running_mean"]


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


def test_writes_that_raise_no_version_last_for_as_long_as_a_state_dict_is_kept(device):
    model, resident, x = twins(Stack, device)
    handle, state = offload(model, device, "1GiB"), model.state_dict()
    for value in (1.0, 2.0, 3.0):
        assert torch.equal(model(x), resident(x))
        state["layers.0.up.bias"].data.fill_(value), state["layers.7.down.bias"].numpy().fill(value)
        resident.layers[0].up.bias.fill_(value), resident.layers[7].down.bias.fill_(value)
    del state
    assert torch.equal(model(x), resident(x))
    before = handle.stats()["uploaded"]
    model(x)
    assert handle.stats()["uploaded"] == before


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
    for budget in (LAYER - 1, -1, "lots", "50%"):
        with pytest.raises(ValueError, match="budget"):
            offload(model, device, budget)
    with pytest.raises(ValueError, match="no values"):
        offload(nn.Linear(2, 2, device="meta"), device)
    assert {type(parameter) for parameter in model.parameters()} == {nn.Parameter}
    assert offload(model, device).stats()["budget"] == 2 * LAYER
    with pytest.raises(ValueError, match="already"):
        offload(model, device)
    for mistake in (model.half, lambda: copy.deepcopy(model), lambda: torch.save(model, io.BytesIO())):
        with pytest.raises(RuntimeError, match="and cannot be"):
            mistake()
    assert torch.equal(model(x), resident(x)) and torch.equal(offload(nn.ReLU(), device)._model(x), x)


@pytest.mark.parametrize(
    "loss",
    [
        lambda model, x: model(x),
        lambda model, x: model.requires_grad_(False)(x) + x,
        lambda model, x: x + model.layers[0].up.bias,
        lambda model, x: x @ model.layers[0].up.weight.T,
        lambda model, x: torch.utils.checkpoint.checkpoint(model, x, use_reentrant=False),
    ],
)
def test_a_backward_pass_is_refused(device, loss):
    model, _, x = twins(Stack, device)
    offload(model, device)
    with torch.enable_grad():
        total = loss(model, x.requires_grad_()).sum()
        with pytest.raises(RuntimeError, match="is for inference"):
            total.backward()


@pytest.mark.parametrize(
    "work",
    [
        lambda self, x: Scaled.apply(x, self.layers[0].up.bias),
        lambda self, x: Scaled.apply(self.layers[1](x), self.layers[0].up.bias),
        lambda self, x: self.shift(x),
    ],
)
def test_a_backward_pass_through_the_model_is_refused_before_any_gradient_is_made(device, work):
    model, x = Stack(), torch.rand(5, WIDTH, device=device, requires_grad=True)
    model.shift = nn.Linear(WIDTH, WIDTH)
    model.shift.forward, model.forward = lambda x: x + model.shift.bias, lambda x: (x, {0: work(model, x)})
    offload(model, device)
    with torch.enable_grad():
        passed_on, made = model(x * 2)
        with pytest.raises(RuntimeError, match="is for inference"):
            made[0].sum().backward()
        assert all(each.grad is None for each in (x, *model.parameters()))
        passed_on.sum().backward()
    assert torch.equal(x.grad, torch.full_like(x, 2))


def test_a_custom_function_outside_the_model_is_refused_a_weights_gradient(device):
    model, _, x = twins(Stack, device)
    offload(model, device)
    # On a GPU, autograd sees that the weight's data is on the host before any hook of ours runs.
    words = "is for inference" if device == "cpu" else "expected device cpu"
    with torch.enable_grad(), pytest.raises(RuntimeError, match=words):
        Scaled.apply(x, model.layers[0].up.bias[:]).sum().backward()


@pytest.mark.filterwarnings("ignore")
def test_compiled_code_is_right(device):
    model, resident, x = twins(Stack, device)
    offload(model, device)
    borrows = lambda model, x: model.layers[1](x * 2) @ model.layers[0].up.weight  # noqa: E731
    for _ in range(2):
        assert torch.equal(torch.compile(model, backend="eager")(x), resident(x))
        assert torch.equal(torch.compile(borrows, backend="aot_eager")(model, x), borrows(resident, x))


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
    assert torch.equal(model(x), resident(x)) and handle.stats()["peak"] == 2 * LAYER


def test_new_data_for_a_weight_never_overwrites_a_view_of_the_old(device):
    model, resident, x = twins(lambda: nn.Sequential(Binary(WIDTH, WIDTH), Layer(), Layer()), device)
    handle = offload(model, device)
    assert all(torch.equal(model(x), resident(x)) for _ in range(3))
    old = model[0].weight.data
    with pytest.raises(RuntimeError, match="has the old"):
        model[0].weight.data = torch.zeros_like(old)
    with pytest.raises(RuntimeError, match="has the old"):
        model.load_state_dict({name: t + 1 for name, t in resident.state_dict().items()}, assign=True)
    model[1].up.weight.t_(), resident[1].up.weight.t_()
    assert_same_state(model, resident)
    handle.remove()
    assert torch.equal(old, resident[0].weight.cpu())


def test_ctrl_c_at_any_call_leaves_the_model_whole(device):
    model, resident, x = twins(lambda: Stack(3), device)
    handle = offload(model, device)

    def is_interrupted(at):
        calls = itertools.count()

        def press(frame, event, _):
            can_raise = frame.f_code.co_name not in UNRAISABLE and "_dynamo" not in frame.f_code.co_filename
            if can_raise and event in ("call", "c_return") and next(calls) == at:
                raise KeyboardInterrupt

        sys.setprofile(press)
        try:
            return model(x) is None
        except KeyboardInterrupt:
            return True
        finally:
            sys.setprofile(None)

    for at in itertools.takewhile(is_interrupted, itertools.count(0, 5)):
        new = Stack(3).state_dict()
        model.load_state_dict(new), resident.load_state_dict(new)
        assert torch.equal(model(x), resident(x)) and not torch.is_grad_enabled(), at
    assert at > 200
    handle.remove()
    assert_same_state(model, resident)


@pytest.mark.filterwarnings("ignore")
def test_other_ways_to_differentiate_or_export_are_right_or_refused(device):
    model, resident, x = twins(Stack, device)
    offload(model, device)
    assert all(map(torch.equal, *(torch.func.jvp(each, (x,), (x,)) for each in (model, resident))))
    weight = model.layers[0].up.weight
    for mistake in [
        lambda: model(x).sum().backward(inputs=[weight]),
        lambda: torch.autograd.grad((x @ weight).sum(), weight, allow_unused=True),
        lambda: torch.autograd.forward_ad.make_dual(weight, torch.ones_like(weight)),
        lambda: torch.export.export(model, (x,)),
    ]:
        with torch.enable_grad(), torch.autograd.forward_ad.dual_level():
            with pytest.raises(RuntimeError, match="is for inference"):
                mistake()
    assert torch.equal(model(x), resident(x))


@pytest.mark.filterwarnings("ignore")
def test_pytorchs_own_transformer_with_padding(device):
    model, resident, x = twins(lambda: nn.Transformer(WIDTH, 2, 3, 1, 8, batch_first=True).eval(), device)
    handle, padding = offload(model, device, least(model, device)), torch.arange(5, device=device)[None] > 2
    ours, theirs = (each(x[None], x[None], src_key_padding_mask=padding) for each in (model, resident))
    assert torch.equal(ours, theirs) and handle.stats()["peak"] <= handle.stats()["budget"]


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this PyTorch has no TorchScript")
@pytest.mark.filterwarnings("ignore")
def test_a_scripted_layer_is_right_and_tracing_is_refused(device):
    model, resident, x = twins(lambda: nn.Sequential(Layer(), torch.jit.script(Layer())), device)
    handle = offload(model, device, LAYER)
    assert torch.equal(model(x), resident(x)) and handle.stats()["peak"] == LAYER
    with pytest.raises(RuntimeError, match="is for inference"):
        torch.jit.trace(lambda x: model(x), x)


def test_no_weights_linger_in_autocast_or_after_an_operation_on_many(device):
    model, _, x = twins(Stack, device)
    handle, caches = offload(model, device), []
    model.layers[0].up.register_forward_hook(lambda *_: caches.append(torch.is_autocast_cache_enabled()))
    with torch.autocast(device):
        model(x)
        assert caches == [False] and torch.is_autocast_cache_enabled()
    assert len(torch.stack([layer.up.weight for layer in model.layers])) == 8
    assert handle.stats()["on_device"] == 2 * LAYER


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


def test_generate_of_a_transformers_model(device):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 4, "num_attention_heads": 4}
    llama = transformers.LlamaConfig(vocab_size=300, tie_word_embeddings=True, **sizes)
    t5 = transformers.T5Config(vocab_size=300, d_model=32, d_ff=64, num_layers=2, decoder_start_token_id=0)
    for make in (
        lambda: transformers.LlamaForCausalLM(llama),
        lambda: transformers.T5ForConditionalGeneration(t5),
    ):
        model, resident, _ = twins(lambda make=make: make().eval(), device)
        handle, prompt = offload(model, device), torch.randint(3, 300, (2, 7), device=device)
        options = {"max_new_tokens": 8, "output_logits": True, "return_dict_in_generate": True}
        ours, theirs = (
            torch.stack(m.generate(prompt.to(m.device), **options).logits) for m in (model, resident)
        )
        assert torch.equal(ours, theirs) and handle.stats()["peak"] <= handle.stats()["budget"]


def test_a_diffusers_model(device):
    diffusers = pytest.importorskip("diffusers")
    sizes = {"block_out_channels": (32, 32, 64, 64), "layers_per_block": 1}
    model, resident, _ = twins(lambda: diffusers.UNet2DModel(16, **sizes).eval(), device)
    handle, noise = offload(model, device), torch.rand(2, 3, 16, 16, device=device)
    assert all(torch.equal(model(noise, step).sample, resident(noise, step).sample) for step in (1, 500))
    assert handle.stats()["peak"] <= handle.stats()["budget"] and model.device == resident.device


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
    with pytest.raises(RuntimeError, match="cannot be captured"), torch.cuda.graph(torch.cuda.CUDAGraph()):
        model(x * 2)
