"""Whether a short program is quicker on all threads, or on the caller's alone."""

import math

SHORT_CYCLES = 1e7  # a longer program always gains from its threads
ROUND_RUNS, TRIAL_RUNS = 256, 4


class Sharing:
    """Cores that share no cache can lose more by passing data than they gain, and threads may be moved at any time.

    So each round of runs ends by timing a few in the present way and a few in the other. Both give the same bits.
    """

    def __init__(self) -> None:
        self.shared = True
        self._runs_left = 4 * TRIAL_RUNS  # in this round; the first is short
        self._least = {True: math.inf, False: math.inf}

    def record(self, seconds: float) -> None:
        """Takes the time of a run that followed `shared`, and sets that for the next."""
        self._runs_left -= 1
        if self._runs_left >= 2 * TRIAL_RUNS:
            return
        self._least[self.shared] = min(self._least[self.shared], seconds)
        if self._runs_left == TRIAL_RUNS:
            self.shared = not self.shared
        elif not self._runs_left:
            self.shared = self._least[True] <= self._least[False]
            self._runs_left, self._least = ROUND_RUNS, {True: math.inf, False: math.inf}
