"""Finds the live objects of a class, for those that torch announces through no hook."""

import gc
from typing import Any


def instances_of(base: type) -> list[Any]:
    """It looks at every object of the process, so ask once, and only when something is suspect."""
    kinds = [base]
    for kind in kinds:
        kinds += type.__subclasses__(kind)
    return [thing for thing in gc.get_referrers(*set(kinds)) if issubclass(type(thing), base)]
