"""Noticing, from the logged flip rates alone, that the mask is not settling."""

import math

from lightning_sp24.errors import warn

HIGH_FLIP_RATE = 0.05
"""The limit for a refresh at every step. It grows with the root of a longer interval."""
HIGHEST_FLIP_RATE = 0.25
"""The highest limit. Two unrelated masks differ in half of their entries."""
GRACE_STEPS = 100
"""New weights are small beside their updates, so early masks always move fast."""
PATIENCE_STEPS = 100
FALLING = 0.9
"""A rate that drops to this fraction of what it was is settling, however high it still is."""


class FlipWatch:
    """Warns once, when the rate has stayed high without falling for `PATIENCE_STEPS`."""

    def __init__(self) -> None:
        self._high_since: tuple[int, float] | None = None
        self._has_warned = False

    def see(self, refresh_step: int, interval: int | None, rate: float) -> None:
        """`interval` is None in a phase whose mask does not move."""
        if self._has_warned:
            return
        limit = min(HIGH_FLIP_RATE * math.sqrt(interval or 1), HIGHEST_FLIP_RATE)
        if interval is None or refresh_step < GRACE_STEPS or rate <= limit:
            self._high_since = None
        elif self._high_since is None or rate < FALLING * self._high_since[1]:
            self._high_since = refresh_step, rate
        elif refresh_step - self._high_since[0] >= PATIENCE_STEPS:
            self._has_warned = True
            warn(
                f"The mask is not settling: {rate:.1%} of its entries changed at step "
                f"{refresh_step}, and that has not fallen since step {self._high_since[0]}. This "
                "costs accuracy. Lower the learning rate, or give a `schedule` with a higher "
                "`masked_decay` or with a last phase that freezes the mask (`mask_interval=None`)."
            )
