"""torch_npu's loss scaler."""

from __future__ import annotations

from typing import Any

import torch

__all__ = ["GradScaler"]


class GradScaler(torch.amp.GradScaler):
    """Like `torch.amp.GradScaler("npu")`, except in two ways, as on hardware.

    An overflow in one optimizer's gradients also skips the others' later steps, until `update()`. And with
    `dynamic=False` the scale is fixed, and no step is skipped.
    """

    def __init__(
        self,
        init_scale: float = 2.0**16,
        growth_factor: float = 2.0,
        backoff_factor: float = 0.5,
        growth_interval: int = 2000,
        dynamic: bool = True,
        enabled: bool = True,
    ) -> None:
        if enabled and not backoff_factor < 1 < growth_factor:
            raise ValueError(
                f"growth_factor must be above 1 and backoff_factor below, not {growth_factor} and {backoff_factor}"
            )
        super().__init__("npu", init_scale, growth_factor, backoff_factor, growth_interval, enabled)
        self._dynamic = dynamic

    def _unscale_grads_(self, *args: Any, **kwargs: Any) -> dict[Any, Any]:
        found: dict[Any, Any] = super()._unscale_grads_(*args, **kwargs)
        return found if self._dynamic else {device: flag.zero_() for device, flag in found.items()}

    def _maybe_opt_step(self, optimizer: Any, optimizer_state: Any, *args: Any, **kwargs: Any) -> Any:
        states = self._per_optimizer_states.values()
        if self._dynamic and any(flag.item() for state in states for flag in state["found_inf_per_device"].values()):
            return None
        return optimizer.step(*args, **kwargs)

    def update(self, new_scale: Any = None) -> None:
        if self._dynamic or new_scale is not None:
            super().update(new_scale)
        elif self._enabled:
            self._per_optimizer_states.clear()

    def state_dict(self) -> dict[str, Any]:
        return {**super().state_dict(), "dynamic": self._dynamic} if self._enabled else {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        if self._enabled:
            self._dynamic = state_dict["dynamic"]
