"""The memory behind the pages, laid out from the layers' declarations.

A page holds its tokens' rows of all layers side by side. Moving a page is then one descriptor whatever the
depth of the model, and neighbouring pages merge into one.
"""

import math

import torch

from glm_ray.models.interface import PagedRows

_ALIGNMENT_BYTES = 128


def _bytes(rows: PagedRows, page_size: int) -> int:
    return page_size * math.prod(rows.shape) * rows.dtype.itemsize


def _aligned(num_bytes: int) -> int:
    return -(-num_bytes // _ALIGNMENT_BYTES) * _ALIGNMENT_BYTES


def page_bytes(declared: list[PagedRows], page_size: int) -> int:
    return sum(_aligned(_bytes(rows, page_size)) for rows in declared)


class PagedCache:
    def __init__(self, declared: list[PagedRows], num_pages: int, page_size: int, device: torch.device) -> None:
        self.spare_page = num_pages  # takes the writes of rows that only fill up a CUDA graph
        # On the host, memory that is never touched costs nothing.
        allocate = torch.zeros if device.type == "cuda" else torch.empty
        self.memory = allocate((num_pages + 1, page_bytes(declared, page_size)), dtype=torch.uint8, device=device)
        self.memory[self.spare_page] = 0
        self.views = {}
        offset = 0
        for rows in declared:
            size = _bytes(rows, page_size)
            view = self.memory[:, offset : offset + size].view(rows.dtype)
            self.views[rows.name] = view.unflatten(1, (page_size, *rows.shape))
            offset += _aligned(size)
