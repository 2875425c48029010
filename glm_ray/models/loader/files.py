"""One safetensors file: what its header lists, and its tensors' bytes. No torch."""

import mmap
from pathlib import Path

import msgspec
import numpy as np
from safetensors import SafetensorError, safe_open

from glm_ray.errors import DeploymentError


class Entry(msgspec.Struct, gc=False):
    """A tensor in a header."""

    dtype: str
    shape: tuple[int, ...]
    data_offsets: tuple[int, int]  # from `data_start`


class Header(msgspec.Struct):
    path: Path
    entries: dict[str, Entry]
    data_start: int
    file_bytes: int


def read_header(path: Path) -> Header:
    try:
        # safetensors checks that the tensors fill the file exactly, but doesn't tell their offsets.
        with safe_open(path, "numpy"), path.open("rb") as file:
            listed = msgspec.json.decode(file.read(int.from_bytes(file.read(8), "little")), type=dict[str, msgspec.Raw])
            data_start = file.tell()
            file_bytes = file.seek(0, 2)
        listed.pop("__metadata__", None)
        decoder = msgspec.json.Decoder(Entry)
        return Header(path, {name: decoder.decode(entry) for name, entry in listed.items()}, data_start, file_bytes)
    except (OSError, SafetensorError, msgspec.DecodeError) as error:
        raise DeploymentError(f"Can't read {path}; it may be an unfinished download: {error}") from None


def map_file(path: Path, file_bytes: int) -> np.ndarray:
    """Its bytes, which stay mapped while any view of them lives."""
    try:
        with path.open("rb") as file:
            return np.frombuffer(mmap.mmap(file.fileno(), file_bytes, prot=mmap.PROT_READ), np.uint8)
    except (OSError, ValueError) as error:
        raise DeploymentError(f"Can't read {path}; it may have changed since loading began: {error}") from None
