"""A quick version of `python -m benchmarks.gate`, on seeds that played no part in choosing the thresholds."""

import pytest

from benchmarks.gate import Simulator, play
from benchmarks.weeks import BAD_WEEKS, CORPORA, GOOD_WEEKS

pytestmark = pytest.mark.long


@pytest.mark.parametrize("name", ["Banking77", "CLINC150"])
def test_bad_weeks_are_stopped_and_good_weeks_pushed(public_data, tmp_path, name):
    corpus = CORPORA[name](public_data)
    played = play(Simulator(corpus.task, tmp_path), corpus, 0, [*BAD_WEEKS, *GOOD_WEEKS])
    wrong = {kind: one.reasons for kind, one in played.items() if not one.is_right}
    # The gate rejects an equally good model now and then, by design.
    assert set(wrong).isdisjoint(BAD_WEEKS) and len(wrong) <= 1, wrong
    assert all((one.overstatement or 0) < 0.05 for one in played.values())
