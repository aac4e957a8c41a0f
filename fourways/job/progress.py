"""How far a run has come, and fp16's loss scale."""

from dataclasses import dataclass

from fourways.errors import UserError

MOST_SKIPPED_STEPS = 30  # in a row; fp16's loss scale needs 16 of them to fall to 1
STEPS_TO_DOUBLE_SCALE = 2000
NOT_FINITE = "the loss or its gradient was not finite {}, which were skipped: lower --lr, or check the data"


@dataclass
class Progress:
    last_step: int
    scaling: bool  # whether the loss scale adapts
    loss_scale: float
    steps_at_scale: int = 0
    step: int = 0
    skipped_steps: int = 0
    skipped_in_a_row: int = 0

    def advance(self, skipped: bool) -> None:
        self.step += 1
        self.skipped_steps += skipped
        self.skipped_in_a_row = count = self.skipped_in_a_row + 1 if skipped else 0
        if self.scaling:  # every rank saw the same overflow, so all scale alike
            self.steps_at_scale = 0 if skipped else (self.steps_at_scale + 1) % STEPS_TO_DOUBLE_SCALE
            if not self.steps_at_scale:
                self.loss_scale = max(1.0, self.loss_scale * (0.5 if skipped else 2))
        if count >= MOST_SKIPPED_STEPS:
            raise UserError(NOT_FINITE.format(f"for {count} steps in a row"))

    def require_mostly_trained(self, is_trial: bool) -> None:
        """fp16 skips steps until its loss scale has fallen far enough. Only a trial may skip them all."""
        is_normal = self.loss_scale > 1 and (is_trial or self.skipped_steps < self.step)
        if 2 * self.skipped_steps > self.step and not is_normal:
            raise UserError(NOT_FINITE.format(f"in {self.skipped_steps} of {self.step} steps"))
