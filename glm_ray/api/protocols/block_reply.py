"""What the Messages and Responses APIs share: a reply is a list of blocks, which a stream opens and closes in turn."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from glm_ray.api.chat.tools import Json
from glm_ray.api.generation import Generation, Piece
from glm_ray.api.parsing.parser import Kind
from glm_ray.api.protocols.reply import Reply, Usage, named_event, new_id
from glm_ray.api.served_model import ServedModel


@dataclass
class Block:
    kind: Kind  # a call's arguments are its text
    id: str
    name: str | None
    parts: list[str] = field(default_factory=list)

    @property
    def text(self) -> str:
        return "".join(self.parts)


class BlockReply(Reply):
    """Subclasses give the events; those of a block are about the last one."""

    block_prefixes: dict[Kind, str]

    def __init__(self, generation: Generation, model: ServedModel, is_empty: bool) -> None:
        """`is_empty`: the request only fills the prefix cache, so the one token that the engine samples is left out."""
        super().__init__(generation, model)
        self._is_empty = is_empty
        self.blocks: list[Block] = []
        self.last = Piece()
        self._has_begun = False

    def body(self) -> Json:
        raise NotImplementedError

    def began(self) -> Iterator[Json]:
        raise NotImplementedError

    def opened(self, block: Block) -> Iterator[Json]:
        raise NotImplementedError

    def grew(self, block: Block, text: str) -> Iterator[Json]:
        raise NotImplementedError

    def closed(self, block: Block) -> Iterator[Json]:
        raise NotImplementedError

    def whole(self, choices: list[Piece]) -> Json:
        for _ in self._take(choices[0]):
            pass
        return self.body()

    def events(self, index: int, piece: Piece) -> bytes:
        self.note(index, piece)
        return self.encoded(self._take(piece))

    def encoded(self, events: Iterator[Json] | list[Json]) -> bytes:
        """Whatever comes first, the stream's opening comes before it."""
        opening = [] if self._has_begun else list(self.began())
        self._has_begun = True
        return b"".join([named_event(self.stamped(each)) for each in (*opening, *events)])

    def stamped(self, event: Json) -> Json:
        return event

    def usage(self) -> Usage:
        return replace(super().usage(), output_tokens=0, reasoning_tokens=0) if self._is_empty else super().usage()

    def _take(self, piece: Piece) -> Iterator[Json]:
        piece = replace(piece, deltas=[], finish_reason="length") if self._is_empty else piece
        self.note(0, piece)
        for kind, text in piece.deltas:
            if kind == "call" or (kind != "arguments" and not (self.blocks and self.blocks[-1].kind == kind)):
                yield from self.closed(self.blocks[-1]) if self.blocks else ()
                self.blocks.append(Block(kind, new_id(self.block_prefixes[kind]), text if kind == "call" else None))
                yield from self.opened(self.blocks[-1])
            if kind != "call":
                self.blocks[-1].parts.append(text)
                yield from self.grew(self.blocks[-1], text)
        self.last = piece
        if piece.finish_reason and self.blocks:
            yield from self.closed(self.blocks[-1])
