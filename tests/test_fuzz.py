import warnings

from fuzz import fuzz


def test_every_call_ends_in_a_result_or_a_clear_error(tmp_path):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        results, clear_errors, faults = fuzz(5000, seed=1, folder=tmp_path)
    assert faults == []
    assert min(results.total(), clear_errors) > 1000 and results["core"] > 100
    assert [function for function, count in results.items() if not count] == []
