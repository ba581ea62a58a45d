"""Where a shim comes from: the wheel, the cache or the compiler. Tiny sources stand in for the real ones."""

import hashlib
import os
import platform
import shutil
import subprocess

import pytest
from conftest import needs_shims

torch = pytest.importorskip("torch")
from pinpool._pytorch.shims import build, compiler  # noqa: E402

COMPILER = shutil.which("c++")
pytestmark = [needs_shims, pytest.mark.skipif(COMPILER is None, reason="it needs a C++ compiler")]


def source_text(answer):
    return f'extern "C" __attribute__((visibility("default"))) int answer() {{ return {answer}; }}\n'


class Machine:
    """A user's machine, with the shims `one` and `two`, and a compiler that counts its runs."""

    def __init__(self, folder, monkeypatch, caplog):
        self.folder, self.patch, self.log = folder, monkeypatch, caplog
        for name in ("SOURCES", "PREBUILT"):
            (folder / name).mkdir()
            monkeypatch.setattr(build, name, folder / name)
        self.cache = folder / "cache"
        monkeypatch.setenv("TORCH_EXTENSIONS_DIR", str(self.cache))
        monkeypatch.setattr(torch, "__version__", "2.14.1+cu130")
        monkeypatch.setattr(torch.version, "git_version", "abc")
        self.write("one", source_text(1))
        self.write("two", source_text(2))
        self.use_compiler()
        self.restart()

    def write(self, name, text):
        (build.SOURCES / f"{name}.cpp").write_text(text)

    def use_compiler(self, first=""):
        script = self.folder / "compiler"
        script.write_text(f'echo >>{self.folder}/runs\n{first}\nexec {COMPILER} "$@"\n')
        self.patch.setenv("CXX", f"sh {script}")

    def restart(self):
        """Forgets what a new process would not know."""
        self.patch.setattr(build, "_loaded", {})
        self.patch.setattr(build, "_compiled", set())
        (self.folder / "runs").write_text("")
        self.log.clear()

    def prebuild(self, name, text=None):
        """Gives the wheel a shim for PyPI's 2.14.1. It answers 100, so a test can tell it from the rest."""
        path = build.PREBUILT / compiler.file_name(
            build.SOURCES / f"{name}.cpp", "2.14.1", "abc", platform.machine()
        )
        command = [COMPILER, "-shared", "-fPIC", "-xc++", "-", "-o", path]
        subprocess.run(command, input=text or source_text(100), text=True, check=True)
        path.write_bytes(path.read_bytes() + hashlib.sha256(path.read_bytes()).digest())
        return path

    def compiles_and_notices(self):
        return len((self.folder / "runs").read_text()), len(self.log.records)


@pytest.fixture
def machine(tmp_path, monkeypatch, caplog):
    return Machine(tmp_path, monkeypatch, caplog)


def found(name):
    return build.library(name).answer(), build.origin(name)


@pytest.mark.parametrize("version", ["2.14.1", "2.14.1+cu128", "2.14.1+cpu"])
def test_a_prebuilt_shim_needs_no_compiler_and_no_cache(machine, monkeypatch, version):
    machine.prebuild("one")
    monkeypatch.setattr(torch, "__version__", version)
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert found("one") == (100, "prebuilt")
    assert not machine.log.records and not machine.cache.exists()


@pytest.mark.parametrize("change", ["release", "commit", "source"])
def test_a_prebuilt_shim_is_not_used_for_anything_else(machine, monkeypatch, change):
    machine.prebuild("one")
    if change == "release":
        monkeypatch.setattr(torch, "__version__", "2.14.1a0+gitabc")
    elif change == "commit":
        monkeypatch.setattr(torch.version, "git_version", "Unknown")
    else:
        machine.write("one", source_text("2 - 1"))
    assert found("one") == (1, "compiled here")
    assert machine.compiles_and_notices() == (1, 1)


def test_shims_compile_together_after_one_notice_and_then_come_from_the_cache(machine):
    # Each run of the compiler waits for the other to start, and fails if it does not.
    both = f"until [ $(wc -l <{machine.folder}/runs) = 2 ]; do sleep 0.01; done"
    machine.use_compiler(first=f"timeout 30 sh -c '{both}' || exit 1")
    build.prepare(["one", "two"])
    assert machine.compiles_and_notices() == (2, 1)
    [notice] = machine.log.records
    assert (notice.name, notice.levelname) == ("pinpool", "WARNING")
    assert "one.cpp and two.cpp" in notice.message and "\n" not in notice.message
    assert notice.created < min(path.stat().st_mtime for path in machine.cache.iterdir())

    machine.restart()
    build.prepare(["one", "two"])
    assert [found("one"), found("two")] == [(1, "compiled here"), (2, "compiled here")]
    assert machine.compiles_and_notices() == (0, 0)
    assert len(os.listdir(machine.cache)) == 2


def test_the_wheel_comes_before_the_cache(machine):
    assert found("one") == (1, "compiled here")
    machine.prebuild("one")
    machine.restart()
    assert found("one") == (100, "prebuilt")


def test_two_conda_environments_do_not_share_a_cached_shim(machine, monkeypatch):
    monkeypatch.setattr(torch.version, "git_version", "Unknown")
    build.prepare(["one"])
    other = machine.folder / "torch"
    other.symlink_to(os.path.dirname(torch.__file__))
    monkeypatch.setattr(torch, "__file__", str(other / "__init__.py"))
    machine.restart()
    build.prepare(["one"])
    assert machine.compiles_and_notices() == (1, 1)


@pytest.mark.parametrize("place", ["wheel", "cache"])
@pytest.mark.parametrize("damage", ["empty", "zeros", "cut short", "a hole", "one bit", "a missing symbol"])
def test_a_file_that_cannot_be_loaded_is_compiled_again(machine, place, damage):
    text = 'int absent(); extern "C" int answer() { return absent(); }'
    path = machine.prebuild("one", text if damage == "a missing symbol" else None)
    whole = path.read_bytes()
    damaged = {"empty": b"", "zeros": bytes(len(whole)), "cut short": whole[:2000]}
    damaged["a hole"] = whole[:4096] + bytes(4096) + whole[8192:]
    damaged["one bit"] = whole[:4200] + bytes([whole[4200] ^ 1]) + whole[4201:]
    path.write_bytes(damaged.get(damage, whole))
    if place == "cache":
        machine.cache.mkdir()
        path.rename(build._cached(build.SOURCES / "one.cpp"))
    assert found("one") == (1, "compiled here")
    assert machine.compiles_and_notices() == (1, 1)


def test_with_no_compiler_nothing_is_announced_and_the_error_says_what_to_do(machine, monkeypatch):
    machine.prebuild("two")
    monkeypatch.setenv("CXX", "no-such-compiler")
    build.prepare(["one", "two"])
    with pytest.raises(RuntimeError, match="finds no no-such-compiler; install a C\\+\\+ compiler"):
        build.library("one")
    assert found("two") == (100, "prebuilt") and not machine.log.records
    machine.use_compiler()
    assert found("one") == (1, "compiled here")


@pytest.mark.parametrize(
    "text, cause",
    [("#error this is the cause", "this is the cause"), ("int absent(); int x = absent();", "cannot load")],
)
def test_a_failed_shim_is_tried_once_and_spares_the_other(machine, text, cause):
    machine.write("one", text)
    build.prepare(["one", "two"])
    for _ in range(2):
        with pytest.raises(RuntimeError, match=cause):
            build.library("one")
    assert found("two") == (2, "compiled here")
    assert machine.compiles_and_notices() == (2, 1)


def test_an_allocator_that_lacks_a_method_is_refused_before_any_wait(machine):
    machine.write("allocator", source_text(3))
    with pytest.raises(RuntimeError, match="does not answer"):
        build.library("allocator")
    assert machine.compiles_and_notices() == (0, 0)


def test_a_cache_that_cannot_be_written_is_named(machine):
    machine.cache.write_text("This is not a folder.")
    with pytest.raises(RuntimeError, match="set TORCH_EXTENSIONS_DIR"):
        build.library("one")


def test_an_old_pytorch_is_refused_before_any_wait(machine, monkeypatch):
    monkeypatch.setattr(torch, "__version__", "2.9.1")
    build.prepare(["one"])
    with pytest.raises(RuntimeError, match="2.11 and later .* this is 2.9.1"):
        build.library("one")
    assert machine.compiles_and_notices() == (0, 0)
