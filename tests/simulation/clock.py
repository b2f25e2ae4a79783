"""Virtual time. Every thread of every process is a greenlet, and one seeded scheduler decides which runs."""

import heapq
import itertools
import random

from greenlet import GreenletExit, getcurrent, greenlet

from farflung.transport.runtime import Runtime

MAX_THREADS = 2


class Task(greenlet):
    def __init__(self, process, work):
        super().__init__(work, parent=process.clock.main)
        self.process = process
        self.ticket = None
        self.awaits = None


class Clock:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.now = 0.0
        self.main = getcurrent()
        self._queue = []
        self._tickets = itertools.count()
        self._tasks = []
        self._waiters = []

    def start(self, process, work):
        task = Task(process, work)
        self._tasks.append(task)
        self.schedule(task, self.now)
        return task

    def schedule(self, task, at):
        """Replaces whatever the task was scheduled for."""
        task.ticket = next(self._tickets)
        heapq.heappush(self._queue, (at, task.ticket, task))

    def block(self, seconds, condition=None):
        task = getcurrent()
        if task.process.dead:
            raise GreenletExit
        self.schedule(task, self.now + seconds)
        if condition:
            task.awaits = condition
            self._waiters.append(task)
        try:
            self.main.switch()
        finally:
            if condition:
                self._waiters.remove(task)

    def run(self, until, seconds):
        """Whether `until` came true within the time."""
        deadline, check_at = self.now + seconds, self.now
        while self.now < deadline:
            if self.now >= check_at:
                if until():
                    return True
                check_at = self.now + 0.25
            at, ticket, task = heapq.heappop(self._queue)
            if ticket != task.ticket or task.process.dead:
                continue
            self.now = max(self.now, at)
            if task.process.frozen_until > self.now:
                self.schedule(task, task.process.frozen_until + self.random.random() * 0.01)
                continue
            task.switch()
            for waiter in self._waiters:
                if waiter.awaits and waiter.awaits():
                    waiter.awaits = None
                    self.schedule(waiter, self.now)
        return False

    def close(self):
        for task in self._tasks:
            task.process.dead = True
        for task in self._tasks:
            if task:
                task.throw()


class Process(Runtime):
    """Its clock has an offset of its own, since no machine may trust another's."""

    def __init__(self, clock, name):
        self.clock, self.name = clock, name
        self.dead = False
        self.frozen_until = 0.0
        self._offset = clock.random.uniform(0, 1000)

    def now(self):
        return self.clock.now + self._offset

    wall = now

    def token(self):
        return f"{self.clock.random.getrandbits(64):016x}"

    def sleep(self, seconds):
        self.clock.block(seconds)

    def wait(self, event, seconds):
        self.clock.block(max(seconds, 1e-6), event.is_set)

    def spawn(self, name, turn, threads=1):
        return _Worker(self, turn, min(threads, MAX_THREADS))


class _Worker:
    def __init__(self, process, turn, threads):
        self._clock, self._turn = process.clock, turn
        self._idle, self._wakes, self._stopped = [], 0, False
        self._tasks = [self._clock.start(process, self._run) for _ in range(threads)]

    def _run(self):
        while not self._stopped:
            wakes = self._wakes
            delay_s = self._turn()
            if delay_s > 0 and wakes == self._wakes and not self._stopped:
                self._idle.append(getcurrent())
                self._clock.block(delay_s)
                if getcurrent() in self._idle:
                    self._idle.remove(getcurrent())

    def wake(self):
        self._wakes += 1
        if self._idle:
            self._clock.schedule(self._idle.pop(0), self._clock.now + self._clock.random.random() * 0.002)

    def stop(self, wait_s=0.0):
        self._stopped = True
        while self._idle:
            self.wake()
        if wait_s:
            self._clock.block(wait_s, lambda: all(task.dead for task in self._tasks))
