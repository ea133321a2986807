"""What `finback check_env` warns of."""

from importlib import metadata

from finback.tools import check_env


def test_a_missing_or_unfit_dependency_is_named_and_a_missing_extra_is_not(monkeypatch):
    listed = ["numpy>=2.0", "pytest<1", "never-installed>=1", 'an-extra; extra == "bench"']
    monkeypatch.setattr(metadata, "requires", lambda _: listed)
    faults = "\n".join(check_env.software_faults())
    assert f"pytest is {metadata.version('pytest')}, and finback needs <1" in faults
    assert "never-installed is not installed" in faults
    assert "numpy" not in faults
    assert "an-extra" not in faults
