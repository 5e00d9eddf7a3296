"""An event loop whose time jumps to the next timer, and the processes that share it."""

import asyncio
import collections
import contextvars
import random
import sys
import time
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from unittest import mock

_running = contextvars.ContextVar("running", default=None)
_START_OF_TIME = 1_800_000_000
_TICK_S = 1e-7


class Process:
    """The tasks and callbacks that pause and die together."""

    def __init__(self, name):
        self.name = name
        self.is_alive, self.is_paused = True, False
        self.tasks = {}  # a set with an order
        self.parked = []

    @staticmethod
    def current():
        return _running.get()

    def spawn(self, work):
        context = contextvars.Context()
        context.run(_running.set, self)
        return asyncio.get_running_loop().create_task(work, context=context)

    def resume(self):
        self.is_paused = False
        asyncio.get_running_loop()._ready.extend(self.parked)
        self.parked.clear()

    def kill(self):
        """Its tasks still unwind, but its disk, store and network no longer listen to it."""
        self.is_alive = False
        self.resume()
        self._reap()

    def _reap(self):
        loop = asyncio.get_running_loop()
        for task in self.tasks:
            loop.call_soon(task.cancel, context=contextvars.Context())  # once it has begun
        if self.tasks:
            loop.call_later(0.01, self._reap, context=contextvars.Context())


class _Ready(collections.deque):
    def __init__(self, loop):
        super().__init__()
        self._nothing = asyncio.Handle(int, (), loop, contextvars.Context())

    def popleft(self):
        handle = super().popleft()
        if (process := handle._context.get(_running)) is None or not process.is_paused:
            return handle
        process.parked.append(handle)
        return self._nothing


class Loop(asyncio.BaseEventLoop):
    """A thread's work is done in one go, a random while after it was asked for."""

    def __init__(self, rng):
        super().__init__()
        self._rng, self._now = rng, 0.0
        self._selector, self._ready = self, _Ready(self)

    def time(self):
        return self._now

    def select(self, timeout_s):
        assert timeout_s is not None, "everything waits, and no timer is set"
        self._now += timeout_s + _TICK_S

    def create_task(self, work, *, name=None, context=None):
        task = super().create_task(work, name=name, context=context)
        if (process := _running.get() if context is None else context.get(_running)) is not None:
            process.tasks[task] = None
            task.add_done_callback(process.tasks.pop, context=contextvars.Context())
        return task

    def run_in_executor(self, _, function, *args):
        future = self.create_future()

        def work():
            try:
                settle, outcome = future.set_result, function(*args)
            except Exception as error:
                settle, outcome = future.set_exception, error
            self.call_later(self._delay_s(), lambda: future.done() or settle(outcome))

        self.call_later(self._delay_s(), work)
        return future

    def _delay_s(self):
        return self._rng.random() * (0.05 if self._rng.random() < 0.02 else 0.001)

    def _process_events(self, _):
        pass

    def _write_to_self(self):
        pass


@contextmanager
def seeded_loop(seed):
    """While it lasts, the product's modules take their time and their chance from it too."""
    rng = random.Random(f"loop {seed}")
    loop = Loop(rng)
    clocks = {"monotonic": loop.time, "time": lambda: _START_OF_TIME + loop.time()}
    stand_ins = {
        "time": SimpleNamespace(**vars(time) | clocks),
        "random": rng,
        "secrets": SimpleNamespace(
            token_hex=lambda size: rng.randbytes(size).hex(), randbits=rng.getrandbits
        ),
    }
    with ExitStack() as stack:
        stack.callback(loop.close)
        for module in [each for name, each in sys.modules.items() if name.startswith("shardwell")]:
            for name, stand_in in stand_ins.items():
                if vars(module).get(name) is sys.modules[name]:
                    stack.enter_context(mock.patch.object(module, name, stand_in))
        yield loop
