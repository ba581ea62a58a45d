"""An offloaded model whose weights are used on streams other than its own."""

import ctypes
import threading
import types
from concurrent.futures import ThreadPoolExecutor

import pinpool
import pytest

torch = pytest.importorskip("torch")

from conftest import DRIVER, ShutStream, needs_driver, needs_gpu  # noqa: E402
from offloading import Stack, twins  # noqa: E402
from offloading import late_link as late_link  # noqa: E402
from pinpool._offload import streams  # noqa: E402
from pinpool.torch import offload  # noqa: E402
from test_offload_changes import weight  # noqa: E402
from test_offload_threads import FORMS  # noqa: E402


@needs_driver
def test_a_change_of_address_follows_the_other_streams_and_holds_them_back():
    memory = pinpool.Pool("1MiB").zeros(3 * 4096, "uint8")
    mirror = pinpool._native.Mirror(*(memory.ctypes.data + 4096 * it for it in range(3)), 4096, [])
    # Pinning, unpinning and loading a kernel wait for all streams, so none is shut meanwhile.
    (own := ShutStream()).open(), (idle := ShutStream()).open()
    is_busy = lambda it: DRIVER.cuStreamQuery(ctypes.c_void_p(it.handle)) != 0  # noqa: E731
    mirror.take_memo((0, own.handle), [], lambda: True, memory.ctypes.data + 8192)
    for step in (mirror.engage, mirror.release):
        busy = ShutStream()
        assert step((0, own.handle), [busy.handle, idle.handle], lambda: True)
        were_held = is_busy(own), is_busy(idle)
        busy.open(), own.open(), idle.open()
        del busy
        assert were_held == (True, True)


def test_every_stream_that_is_or_was_current_is_gathered(monkeypatch):
    class Stream:
        def __init__(self):
            self.waits = []
            self.record_event, self.wait_event = lambda: self, self.waits.append

    default, older, brief, own = (Stream() for _ in range(4))
    chosen, pool = threading.local(), ThreadPoolExecutor(1)
    cuda = types.SimpleNamespace(default_stream=lambda _: default, is_current_stream_capturing=bool)
    cuda.current_stream = lambda _: getattr(chosen, "stream", default)
    monkeypatch.setattr(streams, "torch", types.SimpleNamespace(cuda=cuda))
    monkeypatch.setattr(streams, "_listen", bool), monkeypatch.setattr(streams, "_all", type(streams._all)())
    pool.submit(setattr, chosen, "stream", older).result()
    (known := streams.Streams(torch.device("cuda", 0))).start()
    known.latest = "a change"
    pool.submit(int).result()
    for chosen.stream in (brief, own):
        streams._leave(), streams._enter()
    assert set(known.gather(own)) == {default, older} and own.waits == ["a change", brief]
    pool.shutdown()
    assert known.gather(own) == [default] and own.waits[2:] == [older] and brief.waits == ["a change"]


def by_context(stream, work):
    with torch.cuda.stream(stream):
        return work()


def by_its_own_guard(stream, work):
    with torch.Stream(stream.stream_id, stream.device_index, stream.device_type):
        return work()


@needs_gpu
@FORMS
@pytest.mark.parametrize("who", ["context", "guard", "thread", "older thread", "default"])
def test_a_stream_that_the_program_does_not_order_with_the_model(options, who):
    """The model's stream is slow while the other reads, and the other is slow while it writes."""
    model, resident, _ = twins(lambda: Stack(5, 1024), "cuda")
    side, main, x = torch.cuda.Stream(), torch.cuda.default_stream(), torch.rand(1024, device="cuda")
    pool, expected = ThreadPoolExecutor(1), weight(resident).clone()
    if who == "default":
        side, main = main, side
    if who == "older thread":
        pool.submit(torch.cuda.set_stream, side).result()
    offload(model, **options)
    if who == "thread":
        pool.submit(torch.cuda.set_stream, side).result()
    elsewhere = {"context": by_context, "guard": by_its_own_guard}.get(
        who, lambda _, it: pool.submit(it).result()
    )
    read = torch.no_grad()(lambda: weight(model) * 1)
    write = torch.no_grad()(lambda: (torch.cuda._sleep(200_000_000), weight(model).mul_(2), None)[2])
    # Loading a kernel or getting memory would wait for the whole GPU.
    with torch.cuda.stream(main):
        elsewhere(side, lambda: (torch.cuda._sleep(1), expected * 1, (expected * 1).mul_(2))), model(x)
        model(x), torch.cuda.synchronize(), torch.cuda._sleep(200_000_000)
        reads = []
        with model.layers[1].register_forward_hook(lambda *_: reads.append(elsewhere(side, read))):
            model(x), torch.cuda.synchronize()
        with model.layers[1].register_forward_hook(lambda *_: elsewhere(side, write)):
            model(x), torch.cuda.synchronize()
    assert torch.equal(reads[0], expected) and torch.equal(weight(model), 2 * expected)
    weight(resident).mul_(2)
    assert torch.equal(model(x), resident(x))


@needs_gpu
def test_a_write_on_another_stream_that_the_model_joins_between_layers():
    model, resident, x = twins(lambda: Stack(4), "cuda")
    offload(model), weight(resident).mul_(2), model(x), torch.cuda._sleep(1)
    by_context(side := torch.cuda.Stream(), lambda: (torch.cuda._sleep(200_000_000), weight(model).mul_(2)))
    model.layers[0].register_forward_hook(lambda *_: torch.cuda.current_stream().wait_stream(side))
    assert torch.equal(model(x), resident(x))
