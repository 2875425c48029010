"""What every record between processes is made of, and the two that concern a link itself."""

import msgspec


class Record(msgspec.Struct, array_like=True, gc=False):
    """Travels as an array of its fields. The garbage collector skips it, so it must be in no cycle."""


class Tagged(Record, tag=True):
    """A record that is a whole message, and so carries the name of its class."""


class PeerLost(Tagged):
    """Made up by the transport, in the name of a peer that died, fell silent or gave up on this process."""


class Hello(Tagged):
    """Opens a link, so that each end hears of the other's death. Admission answers with each change of Capacity."""
