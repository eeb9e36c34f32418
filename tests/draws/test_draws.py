"""Any verb, with any options, model, data and surroundings, gives what a plain loop gives.

A failure shows its seed, and `judge.faults(cases.draw_case(seed))` repeats it.
"""

import os
import warnings

import pytest
from hypothesis import Phase, given, note, reject, settings
from hypothesis import strategies as st

from diffparams._utils.cache import clear_all
from tests.draws import cases, judge

DRAWS = int(os.environ.get("DRAWS", "100"))


@pytest.mark.filterwarnings("ignore:diffparams.*saved-tensor hooks")
@pytest.mark.filterwarnings("ignore:Anomaly Detection", "ignore:diffparams. the loop diverges")
@pytest.mark.filterwarnings("ignore:torch.searchsorted.*non-contiguous")
# A smaller seed is no simpler case, so there is nothing to shrink.
@settings(max_examples=DRAWS, phases=[Phase.generate])
@given(st.integers(0, 2**32 - 1))
def test_a_drawn_call_gives_what_a_plain_loop_gives(seed):
    clear_all()
    case = cases.draw_case(seed)
    note(repr(case))
    try:
        with warnings.catch_warnings():
            if case.method == "Forward":
                # torch cannot map or trace the tangents of some writes in place.
                warnings.filterwarnings("ignore", "diffparams.*runs (in a loop|uncompiled)")
            faults = judge.faults(case)
    except judge.NothingToCompare:
        reject()
    except RuntimeError as error:
        if judge.is_due(case, error):
            reject()
        raise
    assert not faults
