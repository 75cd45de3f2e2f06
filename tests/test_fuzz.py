import warnings

from fuzz import fuzz


def test_every_call_ends_in_a_result_or_a_clear_error(tmp_path):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        counts, faults = fuzz(4000, seed=1, folder=tmp_path)
    assert faults == []
    assert min(counts["results"], counts["clear errors"]) > 1000
