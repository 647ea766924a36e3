"""What the two callbacks share beyond a `Driver`."""

import importlib.util
from collections.abc import Iterable
from typing import Any

from lightning_sp24.training.driver import Driver


class BaseCallback(Driver):
    def on_after_optimizer_step(self, *_: Any, **__: Any) -> None:
        """Refuses Fabric, which sends only this event. No trainer sends it."""
        raise TypeError(
            f"Fabric sends {type(self).__name__} none of the events that it needs, so training "
            "would stay dense. Put the loop inside `with Sparse24Session(model, optimizer)` "
            "instead, which takes the same options."
        )

    def _send_plot(self, tensorboard_writers: Iterable[Any], step: int) -> None:
        if self._traces and importlib.util.find_spec("matplotlib"):
            for writer in tensorboard_writers:
                # Closing would import pyplot, which never knew of this figure.
                writer.add_figure("sp24/history", self.plot(), step, close=False)

    def __getstate__(self) -> dict[str, Any]:
        # A run belongs to its process and its model. Launchers and tuners pickle callbacks.
        return {**vars(self), "_run": None}
