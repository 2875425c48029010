"""Every message that a link carries. Both ends run the same release, so none is versioned."""

from glm_ray.ipc.admission import (
    Capacity,
    Cleared,
    Counts,
    Drained,
    Grant,
    LastWords,
    Load,
    OpenRequests,
    Progress,
    Refusal,
    ReplicaReport,
    Reserve,
    Restore,
    Scheduling,
    Starting,
    Unreserve,
    Vacate,
)
from glm_ray.ipc.host_cache import HostLoad, HostProgress, HostStore
from glm_ray.ipc.images import Pixels, WantPixels
from glm_ray.ipc.kv_transfer import Forget, Offer, PagesReady, Pull, Pulled, Release, Reshard
from glm_ray.ipc.pipeline import ActivationPiece, Canvas, Propose
from glm_ray.ipc.power import Allowance, Readings
from glm_ray.ipc.records import Hello, PeerLost
from glm_ray.ipc.requests import Abort, Failed, Submit, Token
from glm_ray.ipc.scheduler_output import SchedulerOutput

Message = (
    PeerLost
    | Submit
    | Abort
    | Token
    | Failed
    | WantPixels
    | Pixels
    | SchedulerOutput
    | Propose
    | Canvas
    | ActivationPiece
    | HostLoad
    | HostStore
    | HostProgress
    | Offer
    | PagesReady
    | Release
    | Pull
    | Reshard
    | Pulled
    | Forget
    | Readings
    | Allowance
    | Load
    | Counts
    | OpenRequests
    | LastWords
    | Starting
    | Progress
    | ReplicaReport
    | Scheduling
    | Hello
    | Capacity
    | Reserve
    | Cleared
    | Drained
    | Restore
    | Grant
    | Refusal
    | Unreserve
    | Vacate
)
