"""What a node has installed. This code is sent to the node, which may lack glm-ray, so it imports none of it."""

import hashlib
import os
import platform
from contextlib import suppress
from importlib import import_module, metadata
from pathlib import Path

ABSENT = "none"
_SOURCE_SUFFIXES = (".py", ".cu", ".cuh")


def own_release() -> str:
    """With a hash of the source, since two commits can have one version and still send different messages."""
    try:
        module = import_module("glm_ray.version")
    except ImportError:
        return ABSENT
    root, digest = Path(str(module.__file__)).parent, hashlib.sha256()
    files = [Path(folder, name) for folder, _, names in os.walk(root, followlinks=True) for name in names]
    for path in sorted(path for path in files if path.suffix in _SOURCE_SUFFIXES):
        digest.update(path.read_bytes())
    return f"{module.VERSION} (source {digest.hexdigest()[:8]})"


def _version(distribution: str) -> str:
    """Without the build, such as +cpu, in which a head with no GPU may differ."""
    with suppress(metadata.PackageNotFoundError):
        return metadata.version(distribution).partition("+")[0]
    return ABSENT


class Survey:
    def releases(self) -> dict[str, str]:
        libraries = {"torch": _version("torch"), "NIXL": _version("nixl"), "Python": platform.python_version()}
        return {"glm-ray": own_release()} | libraries
