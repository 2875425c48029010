"""What the Messages and Responses APIs share: a reply is a list of blocks, which a stream opens and closes in turn."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace

from glm_ray.api.generation import Generation, Piece
from glm_ray.api.json_text import Json
from glm_ray.api.parsing.parser import DeltaKind
from glm_ray.api.protocols.reply import Reply, Usage, named_event, new_id
from glm_ray.api.served_model import ServedModel


@dataclass
class Block:
    """Reasoning, text, or a call, whose text is its arguments."""

    kind: DeltaKind
    id: str
    tool_name: str | None = None
    parts: list[str] = field(default_factory=list)

    @property
    def text(self) -> str:
        return "".join(self.parts)


class BlockReply(Reply):
    """Subclasses give the events. The block that they are called with is always the last of `blocks`."""

    block_id_prefixes: dict[DeltaKind, str]

    def __init__(self, generation: Generation, model: ServedModel, is_prefill_only: bool) -> None:
        """A request that `is_prefill_only` fills the prefix cache, and the one token that is sampled is left out."""
        super().__init__(generation, model)
        self.blocks: list[Block] = []
        self.last_piece = Piece()
        self._is_prefill_only = is_prefill_only
        self._has_begun = False

    def body(self) -> Json:
        """The whole reply as it stands."""
        raise NotImplementedError

    def start_events(self) -> Iterator[Json]:
        raise NotImplementedError

    def block_start_events(self, block: Block) -> Iterator[Json]:
        raise NotImplementedError

    def block_delta_events(self, block: Block, text: str) -> Iterator[Json]:
        raise NotImplementedError

    def block_stop_events(self, block: Block) -> Iterator[Json]:
        raise NotImplementedError

    def whole(self, choices: list[Piece]) -> Json:
        for _ in self._add_piece(choices[0]):  # The blocks are built as the events are drawn.
            pass
        return self.body()

    def events(self, index: int, piece: Piece) -> bytes:
        self.record_usage(index, piece)  # The start events, which come before the piece's own, report it.
        return self.encode_events(self._add_piece(piece))

    def encode_events(self, events: Iterable[Json]) -> bytes:
        """Whatever is sent first, even a keep-alive, has the stream's start events before it."""
        start_events = [] if self._has_begun else list(self.start_events())
        self._has_begun = True
        return b"".join([self.encode_event(event) for event in (*start_events, *events)])

    def encode_event(self, event: Json) -> bytes:
        return named_event(event)

    def usage(self) -> Usage:
        usage = super().usage()
        return replace(usage, output_tokens=0, reasoning_tokens=0) if self._is_prefill_only else usage

    def _add_piece(self, piece: Piece) -> Iterator[Json]:
        if self._is_prefill_only:
            piece = replace(piece, deltas=[], finish_reason="length")
        self.record_usage(0, piece)
        for kind, text in piece.deltas:
            if kind == "call":
                yield from self._begin_block(kind, tool_name=text)
                continue
            if kind != "arguments" and (not self.blocks or self.blocks[-1].kind != kind):
                yield from self._begin_block(kind)
            self.blocks[-1].parts.append(text)
            yield from self.block_delta_events(self.blocks[-1], text)
        self.last_piece = piece
        if piece.finish_reason and self.blocks:
            yield from self.block_stop_events(self.blocks[-1])

    def _begin_block(self, kind: DeltaKind, tool_name: str | None = None) -> Iterator[Json]:
        if self.blocks:
            yield from self.block_stop_events(self.blocks[-1])
        self.blocks.append(Block(kind, new_id(self.block_id_prefixes[kind]), tool_name))
        yield from self.block_start_events(self.blocks[-1])
