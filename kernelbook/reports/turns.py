"""Reports that run side by side share the machine, except while one of them times something on it."""

import threading


class Turns:
    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._working: set[object] = set()
        self._timing: list[object] = []  # the first has the machine, or is waiting for the others' cells to end

    def take(self, job: object, alone: bool = False) -> None:
        """End the job's last turn, and wait for its next."""
        with self._changed:
            self.leave(job)
            if alone:
                self._timing.append(job)
                self._changed.wait_for(lambda: self._timing[0] is job and not self._working)
            else:
                self._changed.wait_for(lambda: not self._timing)
                self._working.add(job)

    def leave(self, job: object) -> None:
        with self._changed:
            self._working.discard(job)
            self._timing = [other for other in self._timing if other is not job]
            self._changed.notify_all()
