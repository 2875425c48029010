"""A rollout's clock that jumps over every wait, so that an hour's timeout takes no time and every run is the same."""

import asyncio
import selectors


class VirtualClock:
    """`on_advance` is called whenever time has moved."""

    def __init__(self):
        self._now_s = 0.0
        self.on_advance = lambda: None

    def now_s(self):
        return self._now_s

    def advance(self, seconds):
        self._now_s += seconds
        self.on_advance()

    def run(self, work):
        with asyncio.Runner(loop_factory=lambda: _Loop(self)) as runner:
            return runner.run(work)


class _Selector(selectors.DefaultSelector):
    """Where the loop would sleep until its next timer, the clock moves there. Signals still arrive."""

    def __init__(self, clock):
        super().__init__()
        self._clock = clock

    def select(self, timeout=None):
        if events := super().select(0):
            return events
        assert timeout is not None, "every task waits for something that will never happen"
        if timeout:
            self._clock.advance(timeout)
        return []


class _Loop(asyncio.SelectorEventLoop):
    def __init__(self, clock):
        self._clock = clock
        super().__init__(_Selector(clock))

    def time(self):
        return self._clock.now_s()

    def run_in_executor(self, executor, function, *arguments):
        """Runs it at once, since time would race ahead of a thread."""

        async def call():
            return function(*arguments)

        return self.create_task(call())
