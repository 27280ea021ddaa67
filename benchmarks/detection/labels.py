"""Label each run by its outcome, never by its fault or by what the rules say."""

from typing import Literal

from benchmarks.detection.store import Recorded, Recording

Label = Literal["good", "lost", "between"]

GOOD_GAIN, LOST_GAIN = 0.9, 0.25
"""As shares of what the fault-free twin gains over the untrained network."""
LEAST_GAIN = 0.03
"""If the twin gains less, a share of its gain is mostly noise."""
GOOD_SCORE, LOST_SCORE = 0.95, 0.75
"""For fine-tunes, as shares of both the twin's and the pretrained encoder's score above chance."""


def label(recording: Recording, recorded: Recorded) -> Label:
    """Compare a run with its twin in `recorded`. A run without a fault is its own twin."""
    twin = recorded[recording.run.twin.name]
    if recording.run.is_finetune:
        lower, higher = sorted([twin.score_after, recording.score_before])
        return _grade(recording.score_after, GOOD_SCORE * higher, LOST_SCORE * lower)
    if twin.gain < LEAST_GAIN:
        return "between"
    return _grade(recording.gain, GOOD_GAIN * twin.gain, LOST_GAIN * twin.gain)


def _grade(value: float, good: float, lost: float) -> Label:
    return "good" if value >= good else "lost" if value <= lost else "between"
