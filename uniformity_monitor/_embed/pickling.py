"""Whether a part of a Plan can travel with a pickled monitor."""

import pickle


def can_be_pickled(value: object) -> bool:
    try:
        pickle.dumps(value)
    except (pickle.PicklingError, TypeError, AttributeError, RuntimeError):
        return False
    return True
