"""The functions that PyTorch's shim calls, with no PyTorch, so that they run on the stand-in driver too."""

from ctypes import CFUNCTYPE, POINTER, Structure, byref, c_bool, c_char_p, c_int, c_size_t, c_void_p

import numpy as np
import pinpool
import pytest
from conftest import DRIVER, HERE, ShutStream, needs_driver, needs_shims, run
from pinpool import _native
from pinpool._pools import owner

MIB = 1 << 20
pytestmark = [needs_shims, needs_driver]


class Failure(Structure):
    _fields_ = [("text", c_char_p), ("kind", c_int)]


class Hooks(Structure):
    _fields_ = [
        ("allocate", CFUNCTYPE(Failure, c_size_t, c_size_t, POINTER(c_size_t))),
        ("free", CFUNCTYPE(c_size_t, c_size_t)),
        ("record", CFUNCTYPE(c_bool, c_size_t, c_size_t, c_size_t)),
        ("empty_cache", CFUNCTYPE(Failure)),
        ("figures", c_void_p),
    ]


hooks = Hooks.from_address(_native.torch_hooks())


def allocate(size):
    block = c_size_t()
    assert hooks.allocate(size, 0, byref(block)).text is None
    return block.value


@pytest.fixture(autouse=True, scope="module")
def four_mebibytes():
    settings = _native.Settings({"limit": "4MiB", "reserve": "2MiB", "source": "shared"}, {})
    _native.configure_torch(settings, None)
    # Only the first allocation that succeeds chooses the device.
    failure = hooks.allocate(1, 99, byref(c_size_t()))
    assert (failure.kind, b"no CUDA device 99" in failure.text) == (0, True)


def test_a_recorded_block_is_not_reused_until_its_stream_has_run():
    block, stream = allocate(MIB), ShutStream()
    try:
        assert hooks.record(block + MIB - 1, 0, stream.handle)
        assert not hooks.record(id(hooks), 0, stream.handle)
        assert hooks.free(block) == MIB
        other = allocate(MIB)
    finally:
        stream.open()
    assert other != block and hooks.free(other) == MIB
    assert hooks.free(allocate(2 * MIB)) == 2 * MIB


def test_emptying_the_cache_keeps_the_reserve_and_no_more():
    for block in [allocate(2 * MIB), allocate(2 * MIB)]:
        hooks.free(block)
    assert hooks.empty_cache().text is None and pinpool.stats()["tensors"]["reserved"] == 2 * MIB


def test_emptying_the_cache_empties_what_pytorch_would_have_cached_and_no_pool_of_the_programs():
    shared, own = (_native.Consumer(_native.Settings({}, {}), is_cache) for is_cache in (True, False))
    pools = shared.pool, owner.pool("saves", 0), own.pool, pinpool.Pool()._native
    assert all(pool.allocate(MIB, None).size == MIB and pool.stats()["reserved"] for pool in pools)
    assert hooks.empty_cache().text is None
    assert [pool.stats()["reserved"] > 0 for pool in pools] == [False, False, True, True]


def test_a_snapshot_ends_with_its_ranges_in_order():
    stream, values = ShutStream(), np.random.default_rng(0).integers(256, size=1000, dtype=np.uint8)
    stream.open()
    assert DRIVER.cuMemAlloc_v2(byref(on_gpu := c_size_t()), c_size_t(1000)) == 0
    copy = on_gpu, c_void_p(values.ctypes.data), c_size_t(1000), c_void_p(stream.handle)
    assert DRIVER.cuMemcpyHtoDAsync_v2(*copy) == 0
    ranges = [(900 - 70 * number, number) for number in range(12)]
    parts = [(on_gpu.value + start, length) for start, length in ranges]
    taken = bytes(np.asarray(_native.snapshot(parts, (owner.pool("saves", 0), 0, stream.handle))))
    assert taken.endswith(b"".join(bytes(values[start:][:length]) for start, length in ranges))


def test_only_want_of_memory_is_reported_as_that():
    assert hooks.allocate(5 * MIB, 0, byref(c_size_t())).kind == 1


def test_the_default_source_pins_where_registering_is_refused():
    if not hasattr(DRIVER, "sim_control"):
        pytest.skip("it needs the stand-in driver")
    program = """
        import pinpool.torch
        from conftest import DRIVER
        from test_hooks import allocate
        DRIVER.sim_control(b"fail cuMemHostRegister_v2 801 0 99")
        pinpool.torch.install()
        allocate(1000)
        for use in ("files", "saves", "models"):
            pinpool._pools.owner.pool(use, 0).allocate(1000, None)
        print(DRIVER.sim_control(b"calls cuMemAllocHost_v2"))
    """
    pytest.importorskip("torch")
    assert run(program, env=HERE) == "4"
