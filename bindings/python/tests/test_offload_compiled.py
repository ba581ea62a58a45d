"""Offloaded models that are compiled, scripted, traced, exported or transformed, beside resident ones."""

import pytest

torch = pytest.importorskip("torch")

from offloading import LAYER, Layer, Stack, is_mirrored, twins  # noqa: E402
from offloading import late_link as late_link  # noqa: E402
from pinpool.torch import offload  # noqa: E402
from torch import nn  # noqa: E402


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("is_first", [True, False], ids=["before", "after"])
@pytest.mark.parametrize("what", ["layers", "model", "model in place", "model that has run", "a function"])
def test_compiled_layers_stay_compiled_and_share_one_graph(device, what, is_first):
    (model, resident, x), graphs, runs = twins(Stack, device), [], []
    torch.compiler.reset()

    def backend(graph, _):
        is_layer = [node.target for node in graph.graph.nodes].count("tanh") == 1
        graphs.append(is_layer)
        return lambda *inputs: runs.append(is_layer and any(map(is_mirrored, inputs))) or graph(*inputs)

    def compiled():
        if what == "layers":
            [layer.compile(backend=backend, fullgraph=True) for layer in model.layers]
        elif what == "model in place":
            model.compile(backend=backend)
        else:
            made = torch.compile((lambda x: model(x * 1)) if what == "a function" else model, backend=backend)
            what == "model that has run" and made(x.to(model.layers[0].up.bias.device))
            return made
        return model

    call = compiled() if is_first else None
    offload(model.to(device), device)
    call, _ = call if is_first else compiled(), runs.clear()
    assert all(torch.equal(call(x), resident(x)) for _ in range(2))
    assert sum(graphs) == 1 and sum(runs) == 16


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("layers", [2, 5, 7])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, torch.enable_grad])
def test_streamed_layers_run_the_graph_of_resident_ones(device, layers, mode):
    """Another compilation could choose other kernels, with other bits."""
    (model, resident, x), graphs = twins(Stack, device), []
    torch.compiler.reset()

    def backend(graph, _):
        return graphs.append(graph) or graph

    [layer.compile(backend=backend) for layer in (*model.layers, *resident.layers)]
    handle = offload(model, device, layers * LAYER)
    with mode():
        expected, count = resident(x), len(graphs)
        assert torch.equal(model(x), expected) and len(graphs) == count and handle.stats()["uploaded"]


@pytest.mark.filterwarnings("ignore")
def test_compiled_code_that_borrows_a_weight_is_right(device):
    model, resident, x = twins(Stack, device)
    offload(model, device)
    borrows = lambda model, x: model.layers[1](x * 2) @ model.layers[2].up.weight  # noqa: E731
    for _ in range(3):
        model.layers[0](x)
        assert torch.equal(torch.compile(borrows, backend="aot_eager")(model, x), borrows(resident, x))


@pytest.mark.filterwarnings("ignore")
def test_transforms_and_export_are_right(device):
    model, resident, x = twins(Stack, device)
    offload(model, device)
    assert all(map(torch.equal, *(torch.func.jvp(each, (x,), (x,)) for each in (model, resident))))
    assert torch.equal(*(torch.func.grad(lambda x, it=it: it(x).sum())(x) for it in (model, resident)))
    assert torch.equal(*(torch.vmap(each)(x) for each in (model, resident)))
    assert torch.equal(torch.export.export(model, (x,)).module()(x), resident(x))
    assert torch.equal(model(x), resident(x))


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this PyTorch has no TorchScript")
@pytest.mark.filterwarnings("ignore")
def test_a_scripted_layer_is_right_and_so_is_a_trace(device):
    model, resident, x = twins(lambda: nn.Sequential(Layer(), torch.jit.script(Layer())), device)
    handle = offload(model, device, LAYER)
    assert torch.equal(model(x), resident(x)) and handle.stats()["peak"] == LAYER
    assert torch.equal(torch.jit.trace(model[0], x)(x), resident[0](x))
