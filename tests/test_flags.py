"""The command line."""

import pytest

from finback.server.flags import parse_options


def parse(flags):
    return parse_options(["--model", "m", *flags.split()])


def test_aliases_and_units():
    options = parse("--tp=8 --dtype half --context-length 32Ki --max-total-tokens 1.5k --dp 1")
    assert (options.tp_size, options.dtype) == (8, "float16")
    assert (options.context_length, options.max_total_tokens) == (32768, 1500)


def test_another_engines_internals_are_accepted_with_one_line(capsys):
    assert parse("--enable-mla --cuda-graph-max-bs 256 --attention-backend fa3") == parse("")
    (line,) = capsys.readouterr().err.splitlines()
    assert "--enable-mla" in line and "--cuda-graph-max-bs" in line


@pytest.mark.parametrize(
    "flags",
    [
        "--quantization gguf",
        "--speculative-eagle-topk 4",
        "--speculative-algorithm EAGLE3",
        "--speculative-num-steps 3 --speculative-num-draft-tokens 8",
        "--dist-init-addr 0.0.0.0:5000",
        "--kv-cache-dtype fp8_e5m2",
        "--tp 0",
        "--context 5",
        "--decode-log-interval 0",
        "--metrics-prefix my-engine",
        "--metrics-prefix 8b",
    ],
)
def test_what_is_not_implemented_or_makes_no_sense_is_refused(flags, capsys):
    with pytest.raises(SystemExit, match="2"):
        parse(flags)
    assert flags.split()[0] in capsys.readouterr().err


def test_the_api_key_may_come_from_the_environment(monkeypatch):
    monkeypatch.setenv("FINBACK_API_KEY", "secret")
    assert parse("").api_key == ("secret",) and "secret" not in repr(parse(""))


def test_flags_for_nccl_logs_and_metrics():
    options = parse(
        "--enable-nccl-nvls --nccl-init-addr node0:5000 --decode-log-interval 40 "
        "--metrics-prefix sglang"
    )
    assert options.enable_nccl_nvls
    assert options.dist_init_addr == "node0:5000"
    assert options.decode_log_interval == 40
    assert options.metrics_prefix == "sglang"


def test_a_server_bounds_its_queue_unasked():
    assert parse("").max_queued_requests == 65_536
