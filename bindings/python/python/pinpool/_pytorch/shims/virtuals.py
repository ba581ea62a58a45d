"""Whether the shim answers every call that a PyTorch can make of its pinned allocator.

A method that the shim left to the base class would never reach PyTorch's own allocator, which may need it.
So the headers decide which PyTorch is accepted, and its version does not.
"""

import re
from collections import Counter
from pathlib import Path

_CLASSES = {"Allocator": "c10/core/Allocator.h", "HostAllocator": "ATen/core/CachingHostAllocator.h"}
# A method's name is the last word before its parameters, which may hold one more level of brackets.
_METHOD = r"(?<![~\w])(\w+)\s*\((?:[^()]|\([^()]*\))*\)"


def flags(include: Path, shim: Path) -> list[str]:
    """The compiler's flags that tell the shim which methods the headers under `include` have."""
    methods: Counter[str] = Counter()
    for name, header in _CLASSES.items():
        found = re.search(rf"^struct \w+ {name}\b[^;]*?\{{(.*?)^\}};", _code(include / header), re.M | re.S)
        if not found:
            raise RuntimeError(f"pinpool cannot find the class {name} in {include / header}; upgrade pinpool")
        declarations = re.findall(r"\bvirtual\b[^;{]*", found[1])
        methods.update(name for each in declarations for name in re.findall(_METHOD + r"[^()]*$", each))
    if unanswered := methods - Counter(re.findall(_METHOD + r"[\w\s]*\boverride\b", _code(shim))):
        raise RuntimeError(
            "this PyTorch's pinned allocator has methods that pinpool does not answer: "
            f"{', '.join(unanswered)}; upgrade pinpool"
        )
    return [f"-DHAS_{method}" for method in methods]


def _code(path: Path) -> str:
    return re.sub(r"//[^\n]*|/\*.*?\*/", "", path.read_text(encoding="utf-8"), flags=re.S)
