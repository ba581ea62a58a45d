"""Finding each shim for the user's PyTorch: in the wheel, else in the cache, else by compiling it."""

import contextlib
import ctypes
import logging
import os
import shlex
import shutil
import sys
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

from . import _compiler

SOURCES = Path(__file__).with_name("shims")
# Only a wheel from `build-wheel` has this folder.
PREBUILT = Path(__file__).with_name("prebuilt")

# For each source, its library and where that came from, or why it could not be compiled.
_loaded: dict[Path, tuple[ctypes.CDLL, str]] = {}
_failures: dict[Path, str] = {}


def check_pytorch() -> None:
    """Raises `RuntimeError` for a PyTorch that no part of pinpool supports."""
    version, oldest = tuple(int(part) for part in torch.__version__.split(".")[:2]), _compiler.OLDEST_PYTORCH
    if version < oldest or torch.version.hip or sys.platform != "linux":
        raise RuntimeError(
            f"pinpool works with PyTorch {oldest[0]}.{oldest[1]} and later for CUDA on Linux, "
            f"and this is {torch.__version__} on {sys.platform}"
        )


def headers() -> Path:
    """A wheel has PyTorch's headers in its package, and conda has them in the environment."""
    own = Path(torch.__file__).with_name("include")
    return own if (own / "c10").is_dir() else Path(sys.base_prefix, "include")


def prepare(names: list[str]) -> None:
    """Loads these shims, and compiles together those that need it. `library` says which failed, and why."""
    with contextlib.suppress(RuntimeError):
        _prepare([SOURCES / f"{name}.cpp" for name in names])


def library(name: str) -> ctypes.CDLL:
    """The shim of this name. Raises `RuntimeError` if it cannot be had."""
    return _shim(name)[0]


def origin(name: str) -> str:
    """Whether `library(name)` is "prebuilt" or "compiled here". It raises as `library` does."""
    return _shim(name)[1]


def compile_library(source: Path, out: Path, flags: Sequence[str] = ()) -> None:
    """Compiles a shared library against the installed PyTorch, or raises `RuntimeError`."""
    _compiler.run(_find_compiler(), source, out, headers(), Path(torch.__file__).with_name("lib"), flags)


def _shim(name: str) -> tuple[ctypes.CDLL, str]:
    source = SOURCES / f"{name}.cpp"
    _prepare([source])
    if source in _failures:
        raise RuntimeError(_failures[source])
    return _loaded[source]


def _prepare(sources: list[Path]) -> None:
    """Puts each source in `_loaded` or `_failures`, unless PyTorch is unsupported or there is no compiler."""
    check_pytorch()
    missing: dict[Path, list[str]] = {}
    for source in sources:
        if source in _loaded or source in _failures:
            continue
        try:
            if not _load_existing(source):
                missing[source] = _compiler.shim_flags(source, headers())
        except RuntimeError as error:
            _failures[source] = str(error)
        except OSError as error:
            _failures[source] = f"pinpool cannot compile {source.name} for PyTorch: {error}"
    if not missing:
        return
    _find_compiler()
    logging.getLogger("pinpool").warning(
        "pinpool is compiling %s for PyTorch %s, which takes some seconds, once",
        " and ".join(source.name for source in missing),
        torch.__version__,
    )
    with ThreadPoolExecutor(len(missing)) as threads:
        list(threads.map(_compile, missing, missing.values()))


def _load_existing(source: Path) -> bool:
    prebuilt = PREBUILT / _compiler.file_name(source, torch.__version__, torch.version.git_version)
    for path, where in [(prebuilt, "prebuilt"), (_cached(source), "compiled here")]:
        with contextlib.suppress(OSError):
            if _compiler.is_intact(path.read_bytes()):
                _loaded[source] = ctypes.CDLL(str(path)), where
                return True
    return False


def _cached(source: Path) -> Path:
    usual = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "torch_extensions")
    # Conda's builds do not know their commit, so their place and their full version tell them apart.
    location = f"{torch.__file__} {torch.__version__}"
    name = _compiler.file_name(source, torch.__version__, torch.version.git_version, location)
    return Path(os.environ.get("TORCH_EXTENSIONS_DIR") or usual, name).absolute()


def _find_compiler() -> list[str]:
    command = shlex.split(os.environ.get("CXX", "")) or ["c++"]
    if not shutil.which(command[0]):
        raise RuntimeError(
            f"pinpool must compile a small shim for PyTorch {torch.__version__}, but finds no {command[0]}; "
            "install a C++ compiler, or set CXX"
        )
    return command


def _compile(source: Path, flags: list[str]) -> None:
    path = _cached(source)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        # Each process builds in a folder of its own, so that many ranks need no lock.
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            compile_library(source, Path(folder, path.name), flags)
            Path(folder, path.name).replace(path)
    except RuntimeError as error:
        _failures[source] = str(error)
        return
    except OSError as error:
        _failures[source] = f"pinpool cannot make {path}: {error}; set TORCH_EXTENSIONS_DIR"
        return
    try:
        _loaded[source] = ctypes.CDLL(str(path)), "compiled here"
    except OSError as error:
        _failures[source] = f"pinpool compiled {source.name} for PyTorch, but cannot load it: {error}"
