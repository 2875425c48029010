"""Gets images encoded by the time their tokens are computed. No torch.

An image's embeddings are rows past the end of the embedding table, and a step names them by negative token ids. So
every kind of step, in a graph or not, takes an image's tokens as it takes any others.

A sequence takes rows for its images in order, a little ahead of its chunks, and lets go as it passes them. It can
therefore always go on with what it holds. Images in its cached prefix are never looked at.

An agent's prompt often ends just after a screenshot, and then its next turn's prefix ends at a page's edge within that.
So when an image gives up its rows, it keeps those past that edge, its tail, for as long as there is room.
"""

from bisect import bisect_right
from collections import OrderedDict, deque
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import chain
from typing import NamedTuple

from glm_ray.config.vision import VisionConfig
from glm_ray.ipc.admission import Limits
from glm_ray.ipc.images import Pixels, PromptImage, WantPixels
from glm_ray.ipc.scheduler_output import Encode
from glm_ray.scheduler.batch import Chunk
from glm_ray.scheduler.budget import ChunkBudget
from glm_ray.scheduler.sequence import Sequence


class _Key(NamedTuple):
    salt: bytes  # as for pages: one API key must not learn from its speed what another has sent
    digest: bytes
    is_tail: bool = False


@dataclass(eq=False)
class _Encoding:
    key: _Key
    token_ids: list[int]  # of all of the image's tokens, or of its last ones
    holders: list[Sequence] = field(default_factory=list)  # the first one's ingress is asked for the pixels
    canvas: bytes | None = None  # from its arrival until a step takes it
    num_blocks: int = 0  # of the tower, that steps have been planned for
    tail_tokens: int = 0

    @property
    def lacks_pixels(self) -> bool:
        return self.canvas is None and not self.num_blocks


class _Held(NamedTuple):
    image: PromptImage
    encoding: _Encoding


@dataclass
class _Progress:
    """A sequence's images that it has not passed yet."""

    ahead: deque[PromptImage]
    held: deque[_Held] = field(default_factory=deque)


class _Planned(NamedTuple):
    sequence: Sequence
    image: PromptImage
    num_blocks: int


class ImageScheduler:
    def __init__(self, vision: VisionConfig, limits: Limits, block_tokens: Callable[[int], int]) -> None:
        """`block_tokens` says how many prompt tokens cost as much as one block does, for an image of so many."""
        self.max_image_tokens = vision.max_image_tokens
        self.wanted_pixels: list[WantPixels] = []  # for the caller to take
        self.num_encoded = 0  # since it was last reported
        self._depth, self._limits, self._block_tokens = vision.depth, limits, block_tokens
        self._free_ids = list(range(-vision.num_embedding_rows, 0))
        self._encodings: dict[_Key, _Encoding] = {}
        # Those that are complete and have no holders, the oldest first.
        self._idle_images: OrderedDict[_Key, _Encoding] = OrderedDict()
        self._idle_tails: OrderedDict[_Key, _Encoding] = OrderedDict()
        self._progress: dict[Sequence, _Progress] = {}  # in the order in which they get rows
        self._planned: dict[_Encoding, _Planned] = {}  # for the step that is being planned

    @property
    def has_planned(self) -> bool:
        return bool(self._planned)

    def add(self, sequence: Sequence) -> None:
        """It has just got its memory, and its cached prefix."""
        images = sequence.request.images
        if ahead := images[bisect_right(images, sequence.scheduled, key=lambda image: image.stop) :]:
            self._progress[sequence] = _Progress(deque(ahead))
            self._hand_out_rows()

    def remove(self, sequence: Sequence) -> None:
        if progress := self._progress.pop(sequence, None):
            for _, encoding in progress.held:
                self._let_go(sequence, encoding)

    def supply(self, sequence: Sequence, pixels: Pixels) -> None:
        encoding = self._encodings.get(_Key(sequence.request.cache_salt, pixels.digest))
        if encoding and encoding.lacks_pixels:
            encoding.canvas = pixels.canvas

    def begin_step(self) -> None:
        """Forgets any plan that led to no step."""
        self._planned.clear()
        self._hand_out_rows()

    def plan(self, sequence: Sequence, budget: ChunkBudget, share: float) -> int:
        """Has the next step encode what fits of the sequence's images. Returns how far its chunk may then reach.

        That is one token short of an image that is not ready, since a draft layer looks at the token after a chunk.
        """
        if (progress := self._progress.get(sequence)) is None:
            return len(sequence.tokens)
        ready_stop = 0  # It matters only if no token lies between two images, and the first must then be passed.
        for image, encoding in progress.held:
            if encoding.lacks_pixels or not self._plan_blocks(sequence, image, encoding, budget, share):
                return max(ready_stop, image.start - 1)
            ready_stop = image.stop
        return max(ready_stop, progress.ahead[0].start - 1) if progress.ahead else len(sequence.tokens)

    def substitute(self, sequence: Sequence, start: int, token_ids: list[int]) -> None:
        """Replaces the placeholders among the sequence's tokens from position `start` on."""
        progress = self._progress.get(sequence)
        for image, encoding in progress.held if progress else ():
            first, stop = max(image.start, start), min(image.stop, start + len(token_ids))
            if first < stop:
                offset = image.stop - len(encoding.token_ids)
                token_ids[first - start : stop - start] = encoding.token_ids[first - offset : stop - offset]

    def commit(self) -> tuple[list[Encode], list[Chunk]]:
        """The planned work, and what it costs each sequence. Call it once the step's sequences have been moved on.

        Rows that it frees are written by later steps at the earliest, which follow this one on the device.
        """
        encodes, costs = [], []
        for encoding, (sequence, image, num_blocks) in self._planned.items():
            first, cost_tokens = encoding.num_blocks, num_blocks * self._block_tokens(image.num_tokens)
            canvas, encoding.canvas, encoding.num_blocks = encoding.canvas or b"", None, first + num_blocks
            encodes.append(
                Encode(encoding.token_ids, image.rows, image.columns, first, encoding.num_blocks, cost_tokens, canvas)
            )
            costs.append(Chunk(sequence, cost_tokens))
            if encoding.num_blocks == self._depth:
                self.num_encoded += 1
        for sequence, progress in list(self._progress.items()):
            while progress.held and progress.held[0].image.stop <= sequence.scheduled:
                self._let_go(sequence, progress.held.popleft().encoding)
            if not (progress.held or progress.ahead):
                del self._progress[sequence]
        self.begin_step()  # now, so that the next pixels travel while this step runs
        return encodes, costs

    def _plan_blocks(
        self, sequence: Sequence, image: PromptImage, encoding: _Encoding, budget: ChunkBudget, share: float
    ) -> bool:
        """True if the image will be complete."""
        planned = self._planned.get(encoding, _Planned(sequence, image, 0))
        wanted_blocks = self._depth - encoding.num_blocks - planned.num_blocks
        num_blocks = budget.take_blocks(self._block_tokens(image.num_tokens), wanted_blocks, share)
        if num_blocks:
            self._planned[encoding] = planned._replace(num_blocks=planned.num_blocks + num_blocks)
        return num_blocks == wanted_blocks

    def _hand_out_rows(self) -> None:
        """The sequences take turns, and none passes one that finds no room, so that a large image can't starve."""
        line = deque(self._progress)
        while line:
            sequence = line.popleft()
            progress = self._progress[sequence]
            if not self._wants_rows(sequence, progress):
                continue
            if (encoding := self._hold(sequence, progress.ahead[0])) is None:
                return
            progress.held.append(_Held(progress.ahead.popleft(), encoding))
            self._progress[sequence] = self._progress.pop(sequence)
            line.append(sequence)

    def _wants_rows(self, sequence: Sequence, progress: _Progress) -> bool:
        """It holds no more than the largest image needs, so a long prompt leaves room for another's screenshot."""
        if not progress.ahead or progress.ahead[0].start > sequence.scheduled + self._limits.max_prefill_tokens:
            return False
        held_tokens = sum(image.num_tokens for image, _ in progress.held)
        return held_tokens + progress.ahead[0].num_tokens <= self.max_image_tokens

    def _hold(self, sequence: Sequence, image: PromptImage) -> _Encoding | None:
        """None if there is no room."""
        key = _Key(sequence.request.cache_salt, image.digest)
        tail = self._encodings.get(key._replace(is_tail=True))
        if tail and max(image.start, sequence.scheduled) >= image.stop - len(tail.token_ids):
            key = tail.key
        if key not in self._encodings:
            if not self._make_room(image.num_tokens):
                return None
            self._encodings[key] = _Encoding(key, self._free_ids[-image.num_tokens :])
            del self._free_ids[-image.num_tokens :]
            self.wanted_pixels.append(WantPixels(sequence.request.id, image.digest))
        self._idle_like(key).pop(key, None)
        encoding = self._encodings[key]
        encoding.holders.append(sequence)
        last_edge = (len(sequence.request.prompt) - 1) // self._limits.page_size * self._limits.page_size
        encoding.tail_tokens = max(encoding.tail_tokens, image.stop - max(image.start, last_edge))
        return encoding

    def _make_room(self, num_rows: int) -> bool:
        """It evicts nothing in vain, since tails must outlast the wait of a large image."""
        idle = chain(self._idle_images.values(), self._idle_tails.values())
        if len(self._free_ids) + sum(len(encoding.token_ids) for encoding in idle) < num_rows:
            return False
        while len(self._free_ids) < num_rows:
            if self._idle_images:
                self._keep_only_tail(self._idle_images.popitem(last=False)[1])
            else:
                self._drop(self._idle_tails.popitem(last=False)[1])
        return True

    def _keep_only_tail(self, encoding: _Encoding) -> None:
        key = encoding.key._replace(is_tail=True)
        if encoding.tail_tokens and key not in self._encodings:
            tail = _Encoding(key, encoding.token_ids[-encoding.tail_tokens :], num_blocks=self._depth)
            self._encodings[key] = self._idle_tails[key] = tail
            encoding.token_ids = encoding.token_ids[: -encoding.tail_tokens]
        self._drop(encoding)

    def _idle_like(self, key: _Key) -> OrderedDict[_Key, _Encoding]:
        return self._idle_tails if key.is_tail else self._idle_images

    def _let_go(self, sequence: Sequence, encoding: _Encoding) -> None:
        asked = encoding.holders[0]
        encoding.holders.remove(sequence)
        if encoding.holders:
            if encoding.lacks_pixels and encoding.holders[0] is not asked:
                self.wanted_pixels.append(WantPixels(encoding.holders[0].request.id, encoding.key.digest))
        elif encoding.num_blocks == self._depth:
            self._idle_like(encoding.key)[encoding.key] = encoding
        else:
            self._drop(encoding)

    def _drop(self, encoding: _Encoding) -> None:
        del self._encodings[encoding.key]
        self._free_ids += encoding.token_ids
