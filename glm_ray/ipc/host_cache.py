"""Between rank 0 and every rank of its replica: copies to and from the host cache."""

from glm_ray.ipc.records import Tagged


class HostLoad(Tagged):
    """Fill `pages` from `host_pages`, and the slot's recurrent state from `state_host_pages` if there are any."""

    pages: list[int]
    host_pages: list[int]
    slot: int
    state_host_pages: list[int]


class HostStore(Tagged):
    """Copy `pages` to `host_pages`, and a state checkpoint, if one is named, to `state_host_pages`."""

    pages: list[int]
    host_pages: list[int]
    checkpoint: int | None
    state_host_pages: list[int]


class HostProgress(Tagged):
    """How far a rank is, since its start. It does its loads in their order, and its stores in theirs."""

    loads: int = 0
    stores: int = 0
    pinned_pages: int = 0  # the first so many host pages may be used
