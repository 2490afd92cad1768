"""A quick version of `python -m benchmarks.gate`, on seeds that were not used to choose the thresholds."""

import pytest

from benchmarks.gate import Simulator, run_scenarios
from benchmarks.weeks import BAD_WEEKS, CORPORA, GOOD_WEEKS

pytestmark = pytest.mark.long


@pytest.mark.parametrize("name", ["Banking77", "CLINC150"])
def test_bad_weeks_are_stopped_and_good_weeks_pushed(public_data, tmp_path, name):
    corpus = CORPORA[name](public_data)
    results = run_scenarios(Simulator(corpus.task, tmp_path), corpus, 0, [*BAD_WEEKS, *GOOD_WEEKS])
    wrong = {scenario: result.reasons for scenario, result in results.items() if not result.is_correct}
    # The gate rejects an equally good model now and then, by design.
    assert set(wrong).isdisjoint(BAD_WEEKS) and len(wrong) <= 1, wrong
    assert all((result.overestimate or 0) < 0.05 for result in results.values())
