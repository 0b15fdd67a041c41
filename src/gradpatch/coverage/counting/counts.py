"""Count gradients over a run of any length in fixed memory."""

import numpy as np

MOST_BINS = 48


class Counts:
    """For each parameter, the synchronisations in which it was trainable and in which it got a gradient.

    Time is kept in bins. When they are full, neighbours merge and each bin spans twice as long.
    """

    def __init__(self, parameters: int) -> None:
        self.syncs = 0
        self.bin_width = 1
        self.this_rank = np.zeros(parameters, np.int64)
        self.missed_in_a_row = np.zeros(parameters, np.int64)
        self.last_gradient = np.zeros(parameters, np.int64)
        self._any_rank = np.zeros((MOST_BINS, parameters), np.int64)
        self._trainable = np.zeros((MOST_BINS, parameters), np.int64)
        self._last = (np.zeros(parameters, bool),) * 3
        self._repeats = 0

    def add(self, anywhere: np.ndarray, here: np.ndarray, trainable: np.ndarray) -> None:
        self.catch_up()
        self._last, self._repeats = (anywhere & trainable, here, trainable), 1
        self.catch_up()

    def repeat(self) -> None:
        """Note one more like the last. It is counted at the next `add` or `catch_up`."""
        self._repeats += 1

    def catch_up(self) -> None:
        given, here, trainable = self._last
        while self._repeats:
            if self.syncs == MOST_BINS * self.bin_width:
                self._widen_bins()
            current, filled = divmod(self.syncs, self.bin_width)
            times = min(self._repeats, self.bin_width - filled)
            self._any_rank[current] += given * times
            self._trainable[current] += trainable * times
            self.this_rank += (here & given) * times
            self.missed_in_a_row += trainable * times
            self.syncs, self._repeats = self.syncs + times, self._repeats - times
            self.missed_in_a_row[given], self.last_gradient[given] = 0, self.syncs

    def any_rank(self) -> np.ndarray:
        return self._any_rank.sum(axis=0)

    def by_bin(self) -> tuple[list[list[int]], list[list[int]]]:
        """Return `(any_rank, trainable)`, each indexed by parameter and then by bin."""
        self.catch_up()
        used = -(-self.syncs // self.bin_width)
        return self._any_rank[:used].T.tolist(), self._trainable[:used].T.tolist()

    def _widen_bins(self) -> None:
        for bins in (self._any_rank, self._trainable):
            bins[: MOST_BINS // 2] = bins[0::2] + bins[1::2]
            bins[MOST_BINS // 2 :] = 0
        self.bin_width *= 2
