"""What every record between processes is made of, and the two that concern a link itself."""

import msgspec


class Record(msgspec.Struct, array_like=True, gc=False):
    pass


class Tagged(Record, tag=True):
    pass


class PeerLost(Tagged):
    """Made up by the transport, in the name of a peer that died, fell silent or gave up on this process."""


class Hello(Tagged):
    """Opens a link, so that each end hears of the other's death. Admission answers with each change of Capacity."""
