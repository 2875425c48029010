"""A model that is a hash, on ranks that run apart and meet only in each step's all-reduce.

A page holds token ids, and a sample is a hash of all that the sequence's pages hold, so any page that is missing, stale
or shared by mistake changes the output. Its recurrent state, if it has any, is the tokens that it has been through,
which must be exactly those before the step's. With a draft layer a page also holds the token after each, and three
drafts in four are right.
"""

import math
from collections import Counter, defaultdict, deque
from copy import copy
from types import SimpleNamespace

from msgspec.structs import replace

from glm_ray.config.vision import VisionConfig
from glm_ray.ipc.host_cache import HostLoad, HostProgress, HostStore
from glm_ray.ipc.kv_transfer import PageSource, Section, Units
from glm_ray.scheduler.batch import ModelRunnerOutput
from glm_ray.scheduler.drafting import Drafter
from glm_ray.scheduler.images import ImageScheduler
from glm_ray.spec_decode.draft_length import DraftChoice

PAGE = 4
VISION = VisionConfig(depth=3, min_image_tokens=1, max_image_tokens=6)
POISON = 666  # a token that kills the replica that computes it
NAN = (
    777  # a token that makes the logits NaN, and those of any sequence whose pages hold it, even in an unused position
)


class PoisonedError(Exception):
    pass


def next_token(context):
    return hash(tuple(context)) % 50


def embedding(canvas, index):
    """An image's pixels are its digest, and each of its embeddings is a token that no text has."""
    return 1000 + 100 * int.from_bytes(canvas) + index


def image_scheduler(limits):
    return ImageScheduler(VISION, limits, lambda image_tokens: 1 + image_tokens // 2)


def expected_output(request):
    tokens = list(request.prompt)
    for image in request.images:
        tokens[image.start : image.stop] = [embedding(image.digest, index) for index in range(image.num_tokens)]
    while len(tokens) < len(request.prompt) + request.max_tokens:
        tokens.append(next_token(tokens))
        if tokens[-1] in request.stop_token_ids:
            break
    return tokens[len(request.prompt) :]


class Rank:
    """One rank's memory, and the steps that it has been given."""

    def __init__(self, limits):
        self.memory = [[None] * PAGE for _ in range(limits.num_pages + 1)]
        self.states = {limits.max_num_seqs: []} if limits.has_state else None  # by slot
        self.reached = self.passed = 0  # all-reduces
        self.steps, self.samples = deque(), []
        self.checkpoints = [None] * limits.num_checkpoints
        self._tables, self._last, self._accepted = defaultdict(list), {}, {}
        self._spare_slot, self._tables[limits.max_num_seqs] = limits.max_num_seqs, [limits.num_pages]
        self._has_draft_layer = limits.has_draft_layer
        self._image_rows = {}  # by token id: an embedding, and the blocks that it has been through

    def advance(self, ranks):
        """Up to the next all-reduce, or past it if all of `ranks` have come."""
        if self.reached == self.passed and self.steps:
            self.samples.append(self._run(self.steps.popleft()))
            self.reached += 1
        elif self.reached > self.passed and all(rank.reached > self.passed for rank in ranks):
            self.passed += 1
            self.after_the_all_reduce()

    def after_the_all_reduce(self):
        """A real rank only samples here. Rank 0 may have completed the step long ago."""

    def move_state(self, step, slot, state):
        self.states[slot] = state

    def _run(self, step):
        for page in step.scrubbed_pages:
            self.memory[page] = [None] * PAGE
        for slot, index, pages in step.new_pages:
            self._tables[slot][index:] = pages
        for slot, checkpoint in step.restores:
            self.states[slot] = [] if checkpoint is None else self.checkpoints[checkpoint]
        for slot, checkpoint in step.snapshots:
            self.checkpoints[checkpoint] = self.states[slot]
        for encode in step.encodes:
            self._encode(encode)
        inputs = map(self._embed, [self._last[slot] for slot in step.slots[: step.num_fed_back]] + step.token_ids)
        known_next = [None] * step.num_fed_back + [*map(self._embed, step.next_token_ids)]
        sampled, logprobs, accepted = [], [], []
        for index, (slot, query_len, length) in enumerate(zip(step.slots, step.query_lens, step.lengths, strict=True)):
            start, is_verified = length - query_len, step.drafts and index < step.num_fed_back
            skipped = self._accepted[slot] if is_verified and step.drafts.in_flight[index] else 0
            start -= step.drafts.in_flight[index] - skipped if is_verified else 0
            context = self._read(slot, start, first := next(inputs))
            tokens = [*context, first]
            for depth in range(query_len - 1):
                if not is_verified:
                    tokens.append(next(inputs))
                elif copied := step.drafts.copied[index]:
                    tokens.append(copied[skipped + depth])
                else:
                    assert self._has_draft_layer
                    tokens.append(next_token(tokens) + (hash((*tokens, 0)) % 4 == 0))
            ends = range(start + 1, len(tokens) + 1) if is_verified else [len(tokens)]
            drawn = [next_token(tokens[:end]) for end in ends]
            right = next(n for n, end in enumerate(ends) if tokens[end : end + 1] != [drawn[n]])
            if self.checkpoints and is_verified:
                right = min(right, PAGE - 1 - start % PAGE)
            following = tokens[1 : ends[0]] + (drawn if known_next[index] is None else [known_next[index]])
            for position in range(start, len(tokens)):
                cell = tokens[position], following[position] if self._has_draft_layer else None
                self.memory[self._tables[slot][position // PAGE]][position % PAGE] = cell
            self._last[slot], self._accepted[slot] = drawn[right], right
            padding = [None] * (step.tokens_per_seq - len(drawn))
            last_page = self.memory[self._tables[slot][(len(tokens) - 1) // PAGE]]
            is_nan = NAN in tokens or any(cell and cell[0] == NAN for cell in last_page)
            sampled += drawn + padding
            logprobs += [math.nan if is_nan else 0.0] * len(drawn) + [0.0] * len(padding)
            accepted.append(right)
            if self.states is not None and slot != self._spare_slot:
                assert self.states[slot] == context, "a sequence has another's state"
                self.move_state(step, slot, tokens[: ends[right]])
        assert len({checkpoint for *_, checkpoint in step.saves}) == len(step.saves)
        for slot, length, checkpoint in step.saves:
            index = step.slots.index(slot)
            assert 0 <= step.lengths[index] - length < step.query_lens[index]
            self.checkpoints[checkpoint] = self.states[slot][:length]
        return ModelRunnerOutput(sampled, logprobs, None, None, accepted if step.drafts else None)

    def _encode(self, encode):
        assert bool(encode.canvas) == (encode.first_block == 0) and encode.first_block < encode.stop_block
        for index, token_id in enumerate(encode.token_ids):
            assert -VISION.num_embedding_rows <= token_id < 0
            value, blocks = (embedding(encode.canvas, index), 0) if encode.canvas else self._image_rows[token_id]
            assert blocks == encode.first_block, "an image skips or repeats a block"
            self._image_rows[token_id] = value, encode.stop_block

    def _embed(self, token_id):
        if token_id is None or token_id >= 0:
            return token_id
        value, blocks = self._image_rows[token_id]
        assert blocks == VISION.depth, "a step reads an image that is not finished"
        return value

    def _read(self, slot, length, next_token_id):
        cells = [cell for page in self._tables[slot] for cell in self.memory[page]][:length]
        assert None not in cells, "a sequence reads a position that was never written"
        context = [token for token, _ in cells]
        assert not self._has_draft_layer or [token for _, token in cells] == [*context, next_token_id][1:]
        return context


class Device(Rank):
    """Rank 0. A step that is waited for takes the other ranks as far as its all-reduce, and no further."""

    def __init__(self, limits, followers=()):
        super().__init__(limits)
        self.ranks, self.launched = [self, *followers], []

    def launch(self, step):
        self.launched.append(step)
        if POISON in step.token_ids:
            raise PoisonedError
        for rank in self.ranks:
            rank.steps.append(step)
        count = len(self.launched)
        return SimpleNamespace(done=lambda: self.passed >= count, wait=lambda: self._wait(count))

    def _wait(self, count):
        while self.passed < count:
            for rank in self.ranks:
                if rank is self or rank.reached < count:
                    rank.advance(self.ranks)
        samples = self.samples[count - 1]
        assert all(rank.samples[count - 1].token_ids == samples.token_ids for rank in self.ranks), "the ranks differ"
        return samples


def page_source(name, rank=0, has_state=False):
    """A rank has a head of its own: of the state if there is any, and otherwise of the pages."""
    own_head, whole = Units(rank, rank + 1, 1, 1), Units(0, 1, 1, 1)
    sections = [Section("pages", False, 0, 0, 1, 1, (), whole if has_state else own_head)]
    sections += [Section("state", True, 1, 0, 1, 1, (), own_head)] * has_state
    return PageSource("", name, b"", [], sections, rank)


class Reader:
    """Stands in for NIXL. A read copies a page at a time, each from its source as that is by then."""

    def __init__(self, rank, cluster):
        self.lease_cells, self.staging = [0] * 2, None
        self._rank, self._cluster, self._reads = rank, cluster, []

    def start_read(self, pull):
        cluster, name = self._cluster, pull.source.agent_name
        local, remote = self._rank, cluster.devices[name].ranks[pull.source.device_index]
        is_state = pull.strip.local_pool == 1
        target, source = (local.states, remote.states) if is_state else (local.memory, remote.memory)
        copies = [(target, to, source, row) for row, to in zip(pull.remote_rows, pull.local_rows, strict=True)]
        cluster.pages_read[name] += 0 if is_state else len(copies)
        return self._start(copies, name, cluster.random.random() < cluster.failure_rate)

    def start_lease_read(self, lease, cell):
        name = lease.holder.agent_name
        return self._start([(self.lease_cells, cell, self._cluster.leases[name], lease.slot)], name, False)

    def is_done(self, read):
        if read.copies:
            return False
        if read.fails:
            raise OSError("a planted fault")
        return True

    def forget(self, agent_name):
        pass

    def advance(self, count):
        for read in self._reads:
            for _ in range(min(count, len(read.copies))):
                target, to, source, index = read.copies.pop()
                if not read.fails:
                    target[to] = copy(source[index])
                elif target is self._rank.memory:
                    target[to] = [(NAN, None)] * PAGE
        self._reads = [read for read in self._reads if read.copies]

    def _start(self, copies, source_name, fails):
        """Memory that is still mapped can be read after its owner's death."""
        self._cluster.random.shuffle(copies)
        fails |= source_name in self._cluster.dead and self._cluster.random.random() < 0.5
        self._reads.append(SimpleNamespace(copies=copies, fails=fails))
        return self._reads[-1]


class Copier:
    """Stands in for a rank's HostCopier. It copies a piece at a time, each from its source as that is by then.

    `host` is the memory that a replica's ranks share. If their pages are the same, they take turns to store them.
    """

    def __init__(self, ranks, index, host, limits):
        self.pinned_pages = limits.num_host_pages
        self._rank, self._index, self._host = ranks[index], index, host
        self._num_copies = len(ranks) if limits.has_state else 1
        self._running, self._num_done = {HostLoad: deque(), HostStore: deque()}, Counter()

    @property
    def is_busy(self):
        return any(self._running.values())

    def start(self, order):
        rank, index, is_load = self._rank, self._index, isinstance(order, HostLoad)
        assert all(page < self.pinned_pages for page in order.host_pages + order.state_host_pages)
        pieces = [
            ((rank.memory, page), (self._host[host_page], index // self._num_copies))
            for page, host_page in zip(order.pages, order.host_pages, strict=True)
            if is_load or host_page % self._num_copies == index % self._num_copies
        ]
        if order.state_host_pages:
            on_gpu = (rank.states, order.slot) if is_load else (rank.checkpoints, order.checkpoint)
            pieces.append((on_gpu, (self._host[order.state_host_pages[index]], 0)))
        self._running[type(order)].append(pieces if is_load else [piece[::-1] for piece in pieces])

    def progress(self):
        return HostProgress(self._num_done[HostLoad], self._num_done[HostStore], self.pinned_pages)

    def advance(self, count, kinds=(HostLoad, HostStore)):
        for kind in kinds:
            running = self._running[kind]
            for _ in range(count):
                if running and running[0]:
                    (target, to), (source, index) = running[0].pop()
                    target[to] = copy(source[index])
                elif running:
                    running.popleft()
                    self._num_done[kind] += 1


def always_drafting(drafts, has_draft_layer=True):
    """Streams copy where they have a match, and otherwise take all the draft layer's."""

    def choose(streams, *_):
        return {chances: DraftChoice(len(chances) or drafts * has_draft_layer, bool(chances)) for chances in streams}

    return Drafter(SimpleNamespace(choose=choose, learn=lambda *_: None), drafts) if drafts else None


def with_drafts(limits, drafts):
    return replace(limits, speculative_tokens=drafts, has_draft_layer=drafts > 0)


def run_despite_refusals(engine, requests):
    """As `Engine.generate`, but the others go on when one is refused, and its refusal stays in `engine.refused`."""
    outputs = {engine.add(request).request.id: [] for request in requests}
    while (tokens := engine.step()) is not None or engine.is_waiting:
        for token in tokens or ():
            outputs[token.request_id].append(token)
    return outputs
