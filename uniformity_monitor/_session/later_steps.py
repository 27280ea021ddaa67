"""Tell a lasting change in training from a random branch, or from tasks that take turns."""

from uniformity_monitor._locate.signature import Signature, are_steady

_STEPS_TO_CONFIRM = 8


class LaterSteps:
    """Follows one rank's traced steps. A change that could be chance must last for several."""

    def __init__(self, first: Signature) -> None:
        self.planned = first
        """The signature of the step that the plan was last compared with."""
        self.are_unsteady = False
        """Whether the latest steps have differed from the plan's, and from each other."""
        self._differing: list[Signature] = []
        self._confirmed: object = None
        """The structure of a change that has lasted. Its numbers are then taken for a schedule."""

    @property
    def is_confirming(self) -> bool:
        return bool(self._differing)

    def on_comparison(self, step: Signature) -> None:
        self.planned = step

    def accepts(self, step: Signature) -> bool:
        """Note the next traced step, and return whether the plan should be compared with it."""
        if step.structure == self._confirmed or not step.could_be_chance(self.planned):
            self._differing, self.are_unsteady = [], False
            return True
        self._differing.append(step)
        if len(self._differing) < _STEPS_TO_CONFIRM:
            return False
        steps, self._differing = self._differing, []
        if are_steady(steps):
            self._confirmed = step.structure
            return True
        self.are_unsteady = any(each.trains_every_layer for each in steps)
        return not self.are_unsteady
