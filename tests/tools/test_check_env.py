"""What `finback check_env` warns of, and its check of the all-reduce."""

import re
import sys
from importlib import metadata
from types import SimpleNamespace

from finback.engine.cluster.launcher import python_child
from finback.tools import check_all_reduce, check_env
from tests.one_card import sharing_the_card


def test_a_missing_or_unfit_dependency_is_named_and_a_missing_extra_is_not(monkeypatch):
    listed = ["numpy>=2.0", "pytest<1", "never-installed>=1", 'an-extra; extra == "bench"']
    monkeypatch.setattr(metadata, "requires", lambda _: listed)
    faults = "\n".join(check_env.software_faults())
    assert f"pytest is {metadata.version('pytest')}, and finback needs <1" in faults
    assert "never-installed is not installed" in faults
    assert "numpy" not in faults
    assert "an-extra" not in faults


def test_several_gpus_get_the_servers_check_and_both_timings(monkeypatch, capsys):
    """The ranks share the first GPU, or the CPUs."""

    def rank_command(_, rank, *arguments):
        command, environment = python_child(
            "tests.engine.fused_ranks", "check_env", rank, *arguments
        )
        return command, sharing_the_card(environment, rank)

    gpu = SimpleNamespace(name="H100", total_memory=2**36, major=9, minor=0)
    monkeypatch.setattr(check_env, "_gpus", lambda: [gpu] * 3)
    monkeypatch.setattr(check_all_reduce, "python_child", rank_command)
    check_env.main([])
    report = capsys.readouterr().out.partition("Fused all-reduce on 2 GPUs")[2]
    table = r"passed.*\ntokens +NCCL +one shot +two shots\n +1( +\d+\.\d){3}\n +4( +\d+\.\d){3}\n"
    assert re.search(table + r"The fused kernel would take up to \d+ tokens", report), report


def test_a_rank_that_dies_or_hangs_ends_the_check(monkeypatch):
    def report(program):
        command = [sys.executable, "-c", f"import sys, time; {program}; time.sleep(600)"]
        monkeypatch.setattr(
            check_all_reduce, "python_child", lambda _, *own: ([*command, *own], {})
        )
        return check_all_reduce.all_reduce_report(2)

    died = report("sys.argv[1] == '1' and sys.exit('out of memory')")
    assert died.endswith("rank 1 ended with status 1:\nout of memory")
    monkeypatch.setattr(check_all_reduce, "SECONDS", 0.5)
    assert "did not end within 0.5 s" in report("pass")
