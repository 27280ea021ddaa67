"""What an alert tells the user to check. Why a run went wrong is for a diagnosis to measure."""

_LEAD = " To check: "
CENTRE = "Its rows are still told apart, so subtract their mean before you compare them by cosine"

_OR_ADD = " (or add WassersteinLoss or VNELoss)"
_BY_RULE = {
    "complete_collapse": f"that whatever keeps samples apart gets a gradient{_OR_ADD}",
    "dimensional_collapse": f"the stop-gradient, predictor or covariance term{_OR_ADD}",
    "degraded": "whether the held-out samples are of the task that you train for",
    "misalignment": "that both views are of one sample, and that augmentation leaves its content",
    "non_finite": "which is the first not to be finite: an input, the loss or a weight",
}


def advised(facts: str, rule: str, *checks: str) -> str:
    """The facts, and then `checks`, or else what suits the rule."""
    checks = checks or ((_BY_RULE[rule],) if rule in _BY_RULE and CENTRE not in facts else ())
    return f"{facts}{_LEAD}{'; '.join(checks)}." if checks else facts


def without_advice(message: str) -> str:
    """Earlier releases' alerts end in a list of causes."""
    return message.partition(_LEAD)[0].partition(" Likely causes: ")[0]
