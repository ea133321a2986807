"""The command line."""

import argparse
import shlex
from fnmatch import fnmatchcase

import pytest

from finback.server.flags import parse_options, server_parser
from finback.server.flags.unsupported import REFUSED


@pytest.fixture(autouse=True)
def no_keys(monkeypatch):
    monkeypatch.delenv("FINBACK_API_KEY", raising=False)
    monkeypatch.delenv("VLLM_API_KEY", raising=False)


def parse(flags):
    return parse_options(["--model", "m", *shlex.split(flags)])


def refusal(flags, capsys):
    with pytest.raises(SystemExit, match="2"):
        parse(flags)
    usage, cause = capsys.readouterr().err.splitlines()
    assert usage.startswith("usage: ")
    return cause


def test_aliases_and_units():
    options = parse("--tp=8 --dtype half --context-length 32Ki --max-total-tokens 1.5k --dp 1")
    assert (options.tp_size, options.dtype) == (8, "float16")
    assert (options.context_length, options.max_total_tokens) == (32768, 1500)


@pytest.mark.parametrize(
    ("short", "full"),
    [
        ("--mem-frac 0.9", "--mem-fraction-static 0.9"),
        ("--mem-fraction=0.9", "--mem-fraction-static 0.9"),
        ("--context 5 --disable-radix", "--context-length 5 --disable-radix-cache"),
        ("--nccl-init node0:5000", "--dist-init-addr node0:5000"),
        ("--speculative-algo eagle", "--speculative-algorithm NEXTN"),
        ("--tensor-parallel 2 --data-parallel 2", "--tp 2 --dp 2"),
        ("--log-l debug", "--log-level debug"),
        ("--tokenizer-p words", "--tokenizer-path words"),  # not vLLM's --tokenizer-pool-size
        ("--max-num-batched-token=512", "--chunked-prefill-size 512"),
        ("--max_model_len=9 --served_model_name=a_b", "--context-length 9 --served-model-name a_b"),
    ],
)
def test_a_flag_may_be_abbreviated_or_have_underscores(short, full):
    assert parse(short) == parse(full) != parse("")


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ("-tp 4 -dp=2 -q fp8", "--tp 4 --dp 2 --quantization fp8"),
        ("--max-model-len 32K", "--context-length 32768"),
        ("--max-model-len 25.6k", "--context-length 25600"),
        ("--max-model-len -1 --device auto", ""),
        ("--gpu-memory-utilization 0.9", "--mem-fraction-static 0.9"),
        ("--max-num-seqs 64", "--max-running-requests 64"),
        ("--max-num-batched-tokens 8K", "--chunked-prefill-size 8192"),
        ("--no-enable-chunked-prefill", "--chunked-prefill-size -1"),
        ("--enable-expert-parallel -tp 8", "--tp 8 --ep 8"),
        (
            "-tp 4 -dp 2 -ep --max-num-seqs 64",
            "--tp 8 --ep 8 --dp 2 --enable-dp-attention --max-running-requests 128",
        ),
        ("--tp 8 --dp 2 --enable-ep-moe", "--tp 8 --dp 2 --ep 8"),
        ("--no-enable-prefix-caching", "--disable-radix-cache"),
        ("--enable-prefix-caching --enable-auto-tool-choice", ""),
        ("--enforce-eager --seed 7", "--disable-cuda-graph --random-seed 7"),
        ("--tokenizer words", "--tokenizer-path words"),
        ("--served-model-name a b", "--served-model-name a"),
        ("--generation-config vllm", "--sampling-defaults openai"),
        ("--tool-call-parser deepseek_v3", "--tool-call-parser deepseekv3"),
        ("--tool-call-parser deepseek_v31", "--tool-call-parser deepseekv31"),
        ("--tool-call-parser deepseek_v32", "--tool-call-parser deepseekv32"),
        ("--tokenizer-mode deepseek_v32", "--chat-template deepseek-v32"),
        ("--tool-call-parser deepseek_v4", "--tool-call-parser deepseekv4"),
        ("--tool-call-parser deepseek_v41", "--tool-call-parser deepseekv41"),
        ("--reasoning-parser deepseek_v4", "--reasoning-parser deepseek-v4"),
        ("--reasoning-parser deepseek_v41", "--reasoning-parser deepseek-v41"),
        ("--tokenizer-mode deepseek_v4", "--chat-template deepseek-v4"),
        ("--tokenizer-mode deepseek_v41", "--chat-template deepseek-v41"),
        ("--tokenizer-mode auto", ""),
        ("--tool-call-parser llama3_json", "--tool-call-parser llama3"),
        ("--tool-call-parser glm45", "--tool-call-parser glm"),
        ("--tool-call-parser glm47", "--tool-call-parser glm"),
        ("--tool-call-parser openai", "--tool-call-parser gpt-oss"),
        ("--tool-call-parser qwen3_xml", "--tool-call-parser qwen3_coder"),
        ("--reasoning-parser glm47", "--reasoning-parser glm45"),
        ("--reasoning-parser openai_gptoss", "--reasoning-parser gpt-oss"),
        ("--reasoning-parser deepseek_r1", "--reasoning-parser deepseek-r1"),
        ("--reasoning-parser deepseek_v3", "--reasoning-parser deepseek-v3"),
        ("-n 2 -r 1 --master-addr a", "--nnodes 2 --node-rank 1 --dist-init-addr a:29501"),
        ("--master-addr fd00::1 --master-port 9", "--dist-init-addr [fd00::1]:9"),
        (
            """--rope-scaling '{"factor": 4}' --hf-overrides '{"a": 1}'""",
            """--json-model-override-args '{"a": 1, "rope_scaling": {"factor": 4}}'""",
        ),
        (
            """--speculative-config '{"method": "deepseek_mtp", "num_speculative_tokens": 2}'""",
            "--speculative-algorithm NEXTN --speculative-num-steps 2",
        ),
        (
            """-sc '{"method": "dspark", "num_speculative_tokens": 7,"""
            """ "draft_sample_method": "greedy", "rejection_sample_method": "block"}'""",
            "--speculative-algorithm DSPARK --speculative-dspark-block-size 7",
        ),
    ],
)
def test_another_spelling_means_the_same(theirs, ours):
    assert parse(theirs) == parse(ours)


@pytest.mark.parametrize("words", ["m --tp 2", "--tp 2 m", "--trust-remote-code m -tp 2"])
def test_the_model_may_be_given_without_a_flag(words):
    assert parse_options(words.split()) == parse("--tp 2")


def test_a_model_is_required(capsys):
    with pytest.raises(SystemExit, match="2"):
        parse_options(["--tp", "2"])
    assert "--model-path" in capsys.readouterr().err


@pytest.mark.parametrize(
    "flags",
    [
        "--enable-mla --cuda-graph-max-bs 256 --attention-backend fa3",
        "--enable-torch-compile --disable-shared-experts-fusion --enable-dp-lm-head",
        "--moe-dense-tp-size 1 --deepep-mode auto --moe-a2a-backend deepep --enable-eplb",
        "--ep-num-redundant-experts 32 --enable-two-batch-overlap --async-scheduling",
        "--cuda-graph-bs 1 2 4 --pp-size 1",
        "--nsa-prefill-backend flashmla_sparse --nsa-decode fa3 --dsa-topk-backend torch",
    ],
)
def test_another_engines_internals_are_accepted_with_one_line(flags, capsys):
    assert parse(flags) == parse("")
    (line,) = capsys.readouterr().err.splitlines()
    assert {word for word in flags.split() if word.startswith("-")} < set(line.split())


def test_vllms_compiler_settings_are_accepted_in_each_spelling(capsys):
    assert parse("-O3 -cc.mode=none --compilation-config.backend eager") == parse("")
    assert capsys.readouterr().err.endswith(": -O -cc --compilation-config\n")


@pytest.mark.parametrize(
    ("flags", "advice"),
    [
        ("--quantization gguf", "fp8"),
        ("--speculative-eagle-topk 4", "a chain"),
        ("--speculative-algorithm EAGLE3", "EAGLE3 is not supported"),
        ("--speculative-num-steps 3 --speculative-num-draft-tokens 8", "a chain"),
        ("--speculative-draft nextn", "own MTP layer"),
        ("""--speculative-config '{"method": "eagle3", "model": "d"}'""", "mtp or ngram"),
        ("""--speculative-config '{"method": "mtp", "model": "d"}'""", "model is not supported"),
        ("""-sc '{"method": "dspark", "rejection_sample_method": "synthetic"}'""", "sampled"),
        ("--dist-init-addr 0.0.0.0:5000", "other nodes can reach"),
        ("--master-addr 0.0.0.0", "other nodes can reach"),
        ("--kv-cache-dtype fp8_e5m2", "fp8_e4m3"),
        ("--tp 0", "from 1"),
        ("--gpu-memory-utilization most", "not a number"),
        ("--max-model-len 4q", "not a count"),
        ("--decode-log-interval 0", "from 1"),
        ("--metrics-prefix my-engine", "Prometheus"),
        ("--metrics-prefix 8b", "Prometheus"),
        ("--disaggregation-mode prefill", "gateway"),
        ("--is-embedding", "only generates"),
        ("--task embed", "only generates"),
        ("--grpc-mode", "HTTP"),
        ("--pp-size 2", "--tp"),
        ("--max-loras 4", "merge the adapter"),
        ("--override-generation-config {}", "generation_config.json"),
        ("--generation-config folder", "generation_config.json"),
        ("--scheduling-policy priority", "higher priority"),
        ("--max 5", "could be --max-total-tokens or"),
        ("--contxt-length 5", "did you mean --context-length?"),
        ("--enable-watermark", "not a flag that finback knows"),
        ("true", "belongs to no flag"),
        ("--api-key ''", "empty"),
        ("--api-key good ' '", "empty"),
    ],
)
def test_a_refusal_names_the_flag_and_gives_a_reason(flags, advice, capsys):
    cause = refusal(flags, capsys)
    assert flags.split()[0] in cause
    assert advice in cause


def test_all_unsupported_flags_are_named_at_once_and_without_their_values(capsys):
    cause = refusal("--admin-api-key=secret --enable-lora --hf-token secret", capsys)
    assert all(flag in cause for flag in ("--admin-api-key", "--enable-lora", "--hf-token"))
    assert "secret" not in cause


def test_no_flag_is_both_taken_and_refused():
    taken = server_parser()._option_string_actions
    patterns = [pattern for each in REFUSED for pattern in each.flags]
    both = {flag for flag in taken for pattern in patterns if fnmatchcase(flag, pattern)}
    assert both == {"--data-parallel-size"}  # the pattern is for vLLM's longer ones


def test_a_tools_own_flags_mix_with_the_servers():
    parser = server_parser("plan")
    parser.add_argument("--gpu")
    parser.add_argument("--batch-size")
    words = ["m", "--gpu", "h200", "--gpu-memory-util", "0.5", "--batch", "4"]
    assert parse_options(words, parser).mem_fraction_static == 0.5
    args = parser.parse_args(words)
    assert (args.gpu, args.batch_size) == ("h200", "4")


def test_a_caller_may_choose_what_an_error_does():
    class Raising(argparse.ArgumentParser):
        def error(self, message):
            raise ValueError(message)

    with pytest.raises(ValueError, match="no LoRA"):
        parse_options(["--model-path=m", "--enable-lora"], server_parser(kind=Raising))


def test_several_keys_may_be_given_either_way():
    assert parse("--api-key a b --api-key=c").api_key == ("a", "b", "c")


@pytest.mark.parametrize("variable", ["FINBACK_API_KEY", "VLLM_API_KEY"])
def test_the_api_key_may_come_from_the_environment(variable, monkeypatch, capsys):
    monkeypatch.setenv(variable, "secret\n")
    assert parse("").api_key == ("secret",)
    assert "secret" not in repr(parse(""))
    assert parse("--api-key other").api_key == ("other",)
    for blank in ("", " "):
        monkeypatch.setenv(variable, blank)
        assert f"{variable}: the key is empty" in refusal("", capsys)


def test_finbacks_own_variable_outranks_vllms(monkeypatch):
    monkeypatch.setenv("FINBACK_API_KEY", "ours")
    monkeypatch.setenv("VLLM_API_KEY", "theirs")
    assert parse("").api_key == ("ours",)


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
