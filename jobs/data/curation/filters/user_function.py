"""The filter that calls a function of the user's own."""

import re
from collections.abc import Mapping

from jobs.contract.filters import OWN_FUNCTION, Filter, register_filter
from jobs.data.curation.own_function import OwnFunction


@register_filter(
    "FILE.py:FUNCTION",
    OWN_FUNCTION,
    hint="of this machine, which is given a text and returns whether to keep it",
)
def user_function(name: re.Match[str], files: Mapping[str, str]) -> Filter:
    import numpy as np

    keeps = OwnFunction("filter", name[1], files[name[1]], name[2])
    return lambda documents: [
        "" if keeps(each.text, bool | np.bool_, "True or False") else keeps.name for each in documents
    ]
