"""The pages of the sequence in each slot, kept alike on the host and on the device."""

import numpy as np
import torch
from torch import Tensor

from glm_ray.config.parallel import ParallelLayout
from glm_ray.integers import cdiv
from glm_ray.ipc.admission import Limits
from glm_ray.ipc.scheduler_output import NewPages
from glm_ray.kernels.interface import upload


class PageTables:
    """Both copies are [slots and the spare one, the longest sequence's pages], and start full of the spare page."""

    def __init__(self, layout: ParallelLayout, limits: Limits, spare_page: int, device: torch.device) -> None:
        self._layout, self.page_size = layout, limits.page_size
        shape = (limits.max_num_seqs + 1, cdiv(limits.max_model_len, limits.page_size))
        self.on_host = np.full(shape, spare_page, np.int32)
        self.on_device = torch.tensor(self.on_host, device=device)

    def extend(self, new_pages: list[NewPages]) -> None:
        """Only the entries that change are copied to the device."""
        width = self.on_host.shape[1]
        changed = []
        for slot, first_index, pages in new_pages:
            self.on_host[slot, first_index : first_index + len(pages)] = pages
            changed.append(slot * width + first_index + np.arange(len(pages)))
        flat_indices = np.concatenate(changed)
        # A slot may get a new owner within the list, so an index may come twice. The device writes duplicates in any
        # order, so each carries the final value, read back from the host's table.
        entries = upload(np.stack([flat_indices, self.on_host.take(flat_indices)]), self.on_device.device)
        self.on_device.put_(entries[0], entries[1].int())

    def slot_mapping_on_host(self, slots: np.ndarray, positions: np.ndarray) -> np.ndarray:
        return self._layout.slot_mapping(self.on_host, slots, positions, self.page_size)

    def slot_mapping_on_device(self, slots: Tensor, positions: Tensor) -> Tensor:
        return self._layout.slot_mapping(self.on_device, slots, positions, self.page_size)
