"""How far a run has come, and fp16's loss scale."""

from dataclasses import dataclass

from fourways.errors import UserError

FIRST_LOSS_SCALE = 65536.0
STEPS_TO_DOUBLE_SCALE = 2000
MOST_SKIPPED_STEPS = 30  # in a row; fp16's loss scale needs 16 of them to fall to 1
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
        if skipped:
            self.skipped_steps += 1
            self.skipped_in_a_row += 1
        else:
            self.skipped_in_a_row = 0
        if self.scaling:
            self.adapt_scale(skipped)
        if self.skipped_in_a_row >= MOST_SKIPPED_STEPS:
            raise UserError(NOT_FINITE.format(f"for {self.skipped_in_a_row} steps in a row"))

    def adapt_scale(self, overflowed: bool) -> None:
        """Every rank saw the same overflow, so all scale alike."""
        self.steps_at_scale += 1
        if overflowed:
            self.loss_scale = max(1.0, self.loss_scale / 2)
            self.steps_at_scale = 0
        elif self.steps_at_scale == STEPS_TO_DOUBLE_SCALE:
            self.loss_scale *= 2
            self.steps_at_scale = 0

    def require_mostly_trained(self, is_trial: bool) -> None:
        """fp16 skips steps until its loss scale has fallen far enough. A trial may end before it has."""
        is_searching = self.loss_scale > 1
        if 10 * self.skipped_steps > self.step and not (is_trial and is_searching):
            message = NOT_FINITE.format(f"in {self.skipped_steps} of {self.step} steps")
            if is_searching:
                message += ". fp16 needs steps to find its loss scale, so use bf16 in a short run"
            raise UserError(message)
