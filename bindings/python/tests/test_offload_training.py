"""A backward pass through an offloaded model, and experts that are read in place."""

import copy
import functools
import gc
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from conftest import HERE, run

torch = pytest.importorskip("torch")

import pinpool  # noqa: E402
from offloading import (  # noqa: E402
    BUDGETS,
    LAYER,
    WIDTH,
    Layer,
    Scaled,
    Stack,
    assert_same_state,
    is_mirrored,
    least,
    twins,
)
from offloading import late_link as late_link  # noqa: E402
from pinpool._pytorch.private.graphs import nodes_since, saved_by  # noqa: E402
from pinpool.torch import offload  # noqa: E402
from test_offload_libraries import adapted, bitsandbytes_4, bitsandbytes_8, llama, torchao_int8  # noqa: E402
from torch import nn  # noqa: E402
from torch.utils.checkpoint import checkpoint  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore")


class Adapter(nn.Module):
    def __init__(self, base, device):
        super().__init__()
        width, self.base, self.dropout = base.in_features, base.requires_grad_(False), nn.Dropout(0.1)
        self.a, self.b = (nn.Linear(*shape, bias=False).to(device) for shape in [(width, 2), (2, width)])

    def forward(self, x):
        return self.base(x) + self.b(self.a(self.dropout(x)))


def adapt(model, device):
    torch.manual_seed(0), model.requires_grad_(False)
    for layer in model.layers:
        layer.up = Adapter(layer.up, device)


def through_layers(call):
    def forward(model, x):
        for layer in model.layers:
            x = call(layer, x)
        return x

    return forward


WAYS = {
    "plain": lambda model, x: model(x),
    "recomputed": through_layers(functools.partial(checkpoint, use_reentrant=False)),
    "reentrant": through_layers(functools.partial(checkpoint, use_reentrant=True)),
    "all recomputed at once": functools.partial(checkpoint, use_reentrant=False),
    "twice": lambda model, x: model(x) + model(x * 2),
    "autocast": lambda model, x: torch.autocast(x.device.type, torch.bfloat16)(model)(x),
    "custom function": lambda model, x: Scaled.apply(model(x), model.layers[0].down.bias),
}


@torch.enable_grad()
def train(model, x, forward=WAYS["plain"]):
    """Three steps, each of two accumulated batches."""
    trained = [each for each in model.parameters() if each.requires_grad]
    optimizer, _ = torch.optim.AdamW(trained, 0.01), torch.manual_seed(0)
    for _ in range(3):
        for scale in (1, 2):
            forward(model, (x * scale).requires_grad_()).float().square().mean().backward()
        nn.utils.clip_grad_norm_(trained, 0.5), optimizer.step(), optimizer.zero_grad()


@pytest.mark.parametrize("is_adapted_first", [True, False])
@pytest.mark.parametrize("way", WAYS)
def test_adapters_learn_the_resident_models_bits_and_frozen_weights_stream_both_ways(
    device, way, is_adapted_first
):
    model, resident, x = twins(Stack, device)
    adapt(resident, device), is_adapted_first and adapt(model, "cpu")
    handle = offload(model, device, 3 * LAYER)
    is_adapted_first or adapt(model, device)
    seen = []

    def look(module, _, out):
        def is_there(*_):
            seen.append(is_mirrored(module.weight) or module.weight.untyped_storage().resizable())  # noqa: E731

        out.requires_grad and out.grad_fn.register_hook(is_there)

    [layer.down.register_forward_hook(look) for layer in model.layers]
    train(model, x, WAYS[way]), train(resident, x, WAYS[way]), assert_same_state(model, resident)
    figures, passes = handle.stats(), 6 * {"twice": 4, "all recomputed at once": 3}.get(way, 2)
    assert len(seen) >= 48 and all(seen) and figures["on_device"] + figures["pinned"] == 8 * (LAYER + 1024)
    assert figures["peak"] <= 3 * LAYER and figures["uploaded"] <= 1.1 * passes * figures["pinned"]
    assert all(it.untyped_storage().resizable() for it in model.parameters() if it.requires_grad)


@pytest.mark.parametrize("way", ["plain", "recomputed", "reentrant"])
def test_the_backward_pass_fetches_ahead(device, way):
    model, _, x = twins(Stack, device)
    handle, held = offload(model.requires_grad_(False), device), []
    note = lambda *_: held.append(handle.stats()["on_device"])  # noqa: E731
    model.layers[4].up.register_forward_hook(
        lambda *call: call[2].grad_fn and call[2].register_hook(note) and None
    )
    with torch.enable_grad():
        WAYS[way](model, x.requires_grad_()).sum().backward()
    assert held == [2 * LAYER] and handle.stats()["on_device"] == 0


@BUDGETS
def test_weights_that_nobody_froze_still_stream_and_get_the_right_gradients(device, budget):
    model, resident, x = twins(Stack, device)
    handle = offload(model, device, budget(model, device))
    twice_in_autocast = torch.autocast(device, torch.bfloat16)(WAYS["twice"])
    (
        train(model, x, twice_in_autocast),
        train(resident, x, twice_in_autocast),
        assert_same_state(model, resident),
    )
    with torch.enable_grad():
        ours, theirs = (torch.autograd.grad(it(x).sum(), list(it.parameters())) for it in (model, resident))
    assert all(map(torch.equal, ours, theirs)) and handle.stats()["peak"] <= handle.stats()["budget"]


def test_a_backward_pass_that_raises_loses_nothing(device):
    model, resident, x = twins(Stack, device)
    handle = offload(model, device)
    hook = model.layers[4].up.register_forward_hook(
        lambda *call: call[2].register_hook(lambda _: 1 / 0) and None
    )
    with torch.enable_grad(), pytest.raises(ZeroDivisionError):
        model(x).sum().backward()
    # A GPU's thread of autograd drops the pass a moment after it has handed the error over.
    deadline = time.monotonic() + 20
    while any(map(is_mirrored, model.parameters())):
        assert time.monotonic() < deadline
        time.sleep(0.01)
    hook.remove(), [each.mul_(0.5) for it in (model, resident) for each in it.parameters()]
    assert_same_state(model, resident)
    assert torch.equal(model(x), resident(x)) and handle.stats()["on_device"] == 0


@pytest.mark.parametrize("prepare", [bitsandbytes_4, bitsandbytes_8, torchao_int8, "compiled"])
def test_quantized_and_compiled_bases(device, prepare):
    def make():
        model = Stack(4, 256)
        prepare == "compiled" or prepare(model)
        (
            adapt(model, "cpu"),
            prepare == "compiled" and [it.compile(backend="aot_eager") for it in model.layers],
        )
        return model

    (model, resident, _), x = twins(make, device), torch.rand(32, 256, device=device)
    handle = offload(model, device)
    train(model, x), train(resident, x)
    assert all(torch.equal(*(it.layers[n].up.b.weight for it in (model, resident))) for n in range(4))
    assert handle.stats()["uploaded"] == 12 * handle.stats()["pinned"] > 0


def with_trainer(model, rows, folder):
    import transformers

    options = {"gradient_checkpointing": True, "save_steps": 2, "report_to": [], "disable_tqdm": True}
    arguments = transformers.TrainingArguments(
        folder, 4, use_cpu=model.device.type == "cpu", max_steps=3, **options
    )
    transformers.Trainer(
        model, arguments, train_dataset=[{"input_ids": it, "labels": it} for it in rows]
    ).train()


def with_accelerate(model, rows, _):
    accelerator = pytest.importorskip("accelerate").Accelerator(cpu=model.device.type == "cpu")
    model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters()))
    for batch in rows.to(accelerator.device).split(4):
        accelerator.backward(model(batch, labels=batch).loss), optimizer.step(), optimizer.zero_grad()


def with_lightning(model, rows, _):
    from test_lightning import lightning, trainer

    class Module(lightning.LightningModule):
        training_step = lambda self, batch, _: self.model(batch, labels=batch).loss  # noqa: E731
        configure_optimizers = lambda self: torch.optim.AdamW(self.parameters())  # noqa: E731

    (module := Module()).model = model
    trainer(model.device.type, [], 3, enable_checkpointing=False).fit(
        module, torch.utils.data.DataLoader(rows, 4)
    )


@pytest.mark.parametrize("framework", [with_trainer, with_accelerate, with_lightning])
def test_peft_under_a_framework(device, framework, tmp_path):
    model, resident, _ = twins(lambda: adapted(llama(attn_implementation="eager")), device)
    handle, rows, before = (
        offload(model, device),
        torch.randint(100, (12, 9)),
        copy.deepcopy(resident.state_dict()),
    )
    for each in (model, resident):
        pytest.importorskip("accelerate.state").AcceleratorState._reset_state(True)
        with torch.enable_grad():
            framework(each, rows, tmp_path)
    assert_same_state(model, resident)
    assert any(not torch.equal(before[name].cpu(), it.cpu()) for name, it in model.state_dict().items())
    assert (
        handle.stats()["uploaded"] > 20 * 4 * 64 * 1024 and handle.stats()["peak"] <= handle.stats()["budget"]
    )


def test_two_ranks_of_distributed_data_parallel(device, tmp_path):
    program = """
        import sys, torch, pinpool.torch
        from test_offload_training import Stack, adapt, assert_same_state, train
        rank, device, results = int(sys.argv[1]), sys.argv[2], []
        torch.distributed.init_process_group("gloo", f"file://{sys.argv[3]}", world_size=2, rank=rank)
        for offloads in (True, False):
            # Each rank starts with other frozen weights, and gets the first rank's.
            model, x = (torch.manual_seed(rank), Stack())[1], torch.rand(5, 64).to(device)
            adapt(model, "cpu"), pinpool.torch.offload(model, device) if offloads else model.to(device)
            train(torch.nn.parallel.DistributedDataParallel(model), x), results.append(model)
        assert_same_state(*results)
        print(sum(each.double().sum().item() for each in results[0].parameters()))
        torch.distributed.destroy_process_group()
    """
    quiet = HERE | {"PYTHONWARNINGS": "ignore", "TORCH_CPP_LOG_LEVEL": "ERROR", "GLOO_SOCKET_IFNAME": "lo"}
    first, second = ThreadPoolExecutor().map(
        lambda rank: run(program, rank, device, tmp_path / "store", env=quiet), (0, 1)
    )
    assert first.splitlines()[-1] == second.splitlines()[-1]


class Mixture(nn.Module):
    top_k = 2

    def __init__(self):
        super().__init__()
        self.gate, self.experts = nn.Linear(WIDTH, 16), nn.ModuleList(Layer() for _ in range(16))

    def forward(self, x):
        picks, out = self.gate(x).topk(self.top_k).indices, x.clone()
        for number, expert in enumerate(self.experts):
            rows = (picks == number).any(-1)
            out[rows] += expert(x[rows]) / 4
        return out


def listed():
    return nn.Sequential(nn.Embedding(8192, WIDTH), *(nn.Sequential(Layer(), Mixture()) for _ in range(4)))


def stacked():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 64, "num_hidden_layers": 4, "num_attention_heads": 4, "moe_intermediate_size": 64}
    config = transformers.Qwen3MoeConfig(vocab_size=8192, **sizes, num_experts=16, num_experts_per_tok=2)
    return transformers.Qwen3MoeModel(config).eval()


@pytest.mark.parametrize("make", [listed, stacked])
def test_few_tokens_read_experts_and_embeddings_in_place_and_many_mirror_the_experts(device, make):
    (model, resident, _), few, many = (
        twins(make, device),
        *(torch.randint(8192, (1, n), device=device) for n in (2, 64)),
    )
    size = lambda word: sum(it.nbytes for name, it in model.named_parameters() if word in name)  # noqa: E731
    assert least(model, device) < size("experts") / 4 / 4
    handle = offload(model, device, size("") - 8192 * WIDTH * 4 - size("experts") // 2 + 8192)

    def uploaded(tokens):
        before, (ours, theirs) = handle.stats()["uploaded"], (each(tokens)[0] for each in (model, resident))
        assert torch.equal(ours, theirs)
        return handle.stats()["uploaded"] - before

    assert (
        uploaded(few) == 0 and uploaded(many) == uploaded(many) == handle.stats()["pinned"] - 8192 * WIDTH * 4
    )
    assert uploaded(few) <= size("experts") / 2 and uploaded(few) == 0
    with torch.enable_grad():
        for tokens in (few, many):
            ours, theirs = (
                torch.autograd.grad(it(tokens)[0].square().sum(), list(it.parameters())[1])
                for it in (model, resident)
            )
            assert torch.allclose(
                ours[0], theirs[0], rtol=0 if device == "cpu" else 1e-3, atol=0 if device == "cpu" else 1e-3
            )
    assert handle.stats()["peak"] <= handle.stats()["budget"]


def test_nothing_grows_over_two_hundred_steps(device):
    model, _, x = twins(lambda: Stack(3), device)
    adapt(model, "cpu"), offload(model, device)
    held = []
    for _ in range(2):
        [train(model, x, WAYS["recomputed"]) for _ in range(33)]
        gc.collect(), held.append((len(gc.get_objects()), pinpool.stats()["models"]))
    assert held[1][0] - held[0][0] < 100 and held[1][1] == held[0][1]


class Converting(nn.Linear):
    def forward(self, x):
        return nn.functional.linear(x.double(), self.weight.to(torch.float64)).float()


def converting():
    model = Stack()
    for layer in model.layers:
        layer.up.__class__ = layer.down.__class__ = Converting
    return model


def compiled_layers():
    model = Stack()
    for layer in model.layers:
        layer.compile(backend="aot_eager")
    return model


@pytest.mark.parametrize(
    "make, dtype", [(Stack, torch.bfloat16), (compiled_layers, torch.bfloat16), (converting, None)]
)
def test_autograd_keeps_no_converted_copy_of_a_streamed_weight(device, make, dtype):
    model, resident, x = twins(lambda: make().requires_grad_(False), device)
    _, kept, slopes = offload(model, device), [], []
    for each in (model, resident):
        with torch.enable_grad(), torch.autocast(device, dtype, dtype is not None):
            loss = each(x.requires_grad_()).sum()
        kept.append(
            sum(
                it.data.numel() == WIDTH * WIDTH
                for node in nodes_since(0, {loss.grad_fn})
                for it in saved_by(node)
            )
        )
        slopes.append(torch.autograd.grad(loss, x)[0])
    assert kept == [0, 16] and torch.equal(*slopes)


@pytest.mark.parametrize("write", [lambda it: it.mul_(2), lambda it: it.data.copy_(it.flip(0))])
def test_a_weight_that_changes_before_its_converted_copy_is_made_again_is_refused(device, write):
    model, _, x = twins(Stack, device)
    offload(model.requires_grad_(False), device)
    with torch.enable_grad(), torch.autocast(device, torch.bfloat16):
        loss = model(x.requires_grad_()).sum()
    write(model.layers[3].up.weight)
    with pytest.raises(RuntimeError, match="changed between a forward pass and its backward"):
        loss.backward()
