"""Sharing compiler processes between builds."""

from tensorkiln.tuning.pool import Pool


class LastingPool(Pool):
    """Compilers that outlive a build, as starting them takes longer than most tests' kernels do."""

    def close(self):
        if self._busy:
            super().close()

    def stand_in(self, size, *, fragile=False):
        return Pool(size, fragile=True) if fragile else self
