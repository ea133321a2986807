"""The operators' commands, as they are written for SGLang, on a small model and small files."""

import csv
import json
import re
import subprocess
import sys
from types import SimpleNamespace

import pyarrow.parquet
import pytest

from finback.config import StartupError
from finback.tools import run
from finback.tools.check_env import gpu_faults
from finback.tools.evals.datasets import Question, read_questions
from finback.tools.evals.scores import sign_test, wilson_interval
from tests.checkpoints import CONFIGS
from tests.scripted import scripted
from tests.server.chat.vocabularies import write_vocabulary
from tests.servers import EXACT, serve

GSM8K = [{"question": f"What is {n} + 1000?", "answer": f"Add.\n#### 1,00{n}"} for n in range(8)]
MMLU = [["Question", "A", "B", "C", "D", "Answer", "Subject"]]
MMLU += [
    [f'Is "{n}", a; b?\nSay.', "w", "x", "y", "z", "ABBB"[n], ("law", "art")[n % 2]]
    for n in range(4)
]
GPQA = [
    ["Question", "Correct Answer", *(f"Incorrect Answer {n}" for n in (1, 2, 3))],
    *([f"t{n}", *"wxyz"] for n in range(2)),
]


def write_table(path, rows, encoding="utf-8", **dialect):
    with path.open("w", newline="", encoding=encoding) as file:
        csv.writer(file, **dialect).writerows(rows)
    return path


def command(line, folder, *more):
    arguments = [sys.executable, "-m", *f"finback.{line}".split(), *map(str, more)]
    return subprocess.run(
        arguments, cwd=folder, check=True, stdout=subprocess.PIPE, text=True
    ).stdout


def test_sglangs_client_commands(checkpoint, tmp_path):
    (tmp_path / "DeepSeek-V2-Lite").symlink_to(checkpoint("v2-lite"))
    talks = [
        {"conversations": [{"value": "t5 " * n}, {"value": "t6 t6 t6 t6 t6"}]}
        for n in (2, 9, 30, 2000)
    ]
    (tmp_path / "ShareGPT_V3_unfiltered_cleaned_split.json").write_text(
        json.dumps([*talks, {"conversations": []}])
    )
    flags = ("--chat-template", "chatml", "--context-length", 100)
    with serve("--model-path", checkpoint("v2-lite"), *EXACT, *flags) as server:
        port = ("--port", server.base_url.port)
        report = command(
            "bench_serving --backend sglang --tokenizer DeepSeek-V2-Lite --dataset-path "
            "ShareGPT_V3_unfiltered_cleaned_split.json --num-prompts 1000 --request-rate 128",
            tmp_path,
            *port,
        )
        assert re.search(r"Successful requests: +2 .*generated tokens: +10 ", report, re.S)
        report = command(
            "bench_serving --backend sglang --dataset-name random --num-prompt 2048 "
            "--random-input 1024 --random-output 1024 --random-range-ratio 1 "
            "--max-concurrency 2048",
            tmp_path,
            *port,
            "--random-input",
            3,
            "--random-output",
            2,
        )
        assert re.search(r"Successful requests: +2048 .*generated tokens: +4096 ", report, re.S)
        report = command(
            "test.run_eval --port 30000 --eval-name gpqa --num-examples 198 "
            "--max-tokens 128000 --repeat 8 --thinking-mode deepseek-v3",
            tmp_path,
            *port,
            "--data-path",
            write_table(tmp_path / "gpqa.csv", GPQA),
        )
        assert "Score: 0.000" in report and "Invalid: 1.000" in report
    labels = [json.loads(line)["label"] for line in next(tmp_path.glob("gpqa_*.jsonl")).open()]
    assert len(labels) == 16 and set(labels) == set("ABCD")
    assert re.search(
        r"CUDA available: \w+.*PyTorch: 2.*ulimit soft: \d+", command("check_env", tmp_path), re.S
    )


def test_gpqa_runs_in_deepseek_v32s_thinking_mode(checkpoint, tmp_path):
    write_vocabulary(tmp_path, template="", tags="special")
    flags = ("--tokenizer-path", tmp_path, "--context-length", 1024)
    with serve("--model-path", checkpoint("v3.2"), *EXACT, *flags) as server:
        command(
            "test.run_eval --eval-name gpqa --thinking-mode deepseek-v3 --max-tokens 4",
            tmp_path,
            *("--port", server.base_url.port),
            *("--data-path", write_table(tmp_path / "gpqa.csv", GPQA)),
        )
    answers = [json.loads(line) for line in next(tmp_path.glob("gpqa_*.jsonl")).open()]
    # What it writes is all reasoning, which is no answer.
    assert [answer["text"] for answer in answers] == ["", ""]
    assert max(answer["tokens"] for answer in answers) == 4


def test_bench_one_batch(checkpoint, tmp_path):
    (tmp_path / "DeepSeek-V2").symlink_to(checkpoint("v2"))
    report = command(
        "bench_one_batch --model-path DeepSeek-V2 --tensor-parallel-size 4 --quantization fp8 "
        "--batch-size 1 --input-len 7288 --output-len 200 --trust-remote-code",
        tmp_path,
        "--device",
        "cpu",
        "--input-len",
        100,
        "--output-len",
        8,
        "--profile",
    )
    timed = ["Prefill.", *["Decode"] * 5, "Decode.", "Total."]
    assert [line.split()[0] for line in report.splitlines()][:19] == [
        "Warmup",
        *timed,
        "Benchmark",
        *timed,
        "Profile",
    ]
    result = json.loads((tmp_path / "result.jsonl").read_text())
    assert result["overall_throughput"] == pytest.approx(108 / result["total_latency"])
    assert (
        "aten::" in report
        and json.loads((tmp_path / "profile_1x100.trace.json").read_text())["traceEvents"]
    )


def test_an_eval_is_scored_resumed_and_compared(tmp_path, capsys):
    data, old, new = write_table(tmp_path / "mmlu.csv", MMLU), tmp_path / "old", tmp_path / "new"

    def score(server, *flags):
        run("run_eval", ["--base-url", server.url, *map(str, flags)])
        return capsys.readouterr().out

    with scripted() as server:
        server.say("Answer: A, or rather **Answer:** (B)")
        assert "art: 1.000\nlaw: 0.500\nScore: 0.750" in score(
            server, "--data-path", data, "--output-file", old
        )
        new.write_text(old.read_text()[:-20])
        server.say("I cannot say.")
        assert "Invalid: 0.250" in score(server, "--data-path", data, "--output-file", new)
        assert "on 4 in common" in score(server, "--compare", old, new)
        with pytest.raises(SystemExit, match="another --output-file"):
            score(
                server, "--data-path", data, "--output-file", new, "--nsub", 1, "--temperature", 1
            )
        pyarrow.parquet.write_table(
            pyarrow.Table.from_pylist(GSM8K), sums := tmp_path / "gsm8k.parquet"
        )
        server.say("It is 7-1, so $1,006.00.\nQuestion: 5")
        sums = ("--eval-name", "gsm8k", "--data-path", sums, "--num-questions", 2, "--output-file")
        assert (
            "Score: 0.500" in score(server, *sums, tmp_path / "sums")
            and server.prompt.count("####") == 5
        )
        server.engine.ready = None  # as while the weights load
        with pytest.raises(SystemExit, match="no score, as 2 requests failed: 2 with status 503"):
            score(server, *sums, tmp_path / "failed", "--model", "m")


def test_the_statistics_agree_with_published_tables():
    assert wilson_interval(81 / 263, 263) == pytest.approx((0.2553, 0.3662), abs=1e-4)
    assert sign_test(2, 8) == 112 / 1024 and sign_test(0, 0) == 1


def test_a_data_file_reads_the_same_however_it_was_saved(tmp_path):
    def read(rows, **how):
        return read_questions("mmlu", write_table(tmp_path / "mmlu.csv", rows, **how))

    wanted, loud = read(MMLU, lineterminator="\n"), [[name.upper() for name in MMLU[0]], *MMLU[1:]]
    assert wanted[1] == Question('Is "1", a; b?\nSay.', "B", tuple("wxyz"), subject="art")
    assert read([[], *MMLU[:2], [], *MMLU[2:], [""] * 7], encoding="utf-8-sig") == wanted
    assert read(loud, delimiter=";") == read(MMLU, delimiter="\t") == wanted
    write_table(tmp_path / "art_test.csv", [MMLU[2][:6]])
    assert read_questions("mmlu", tmp_path) == wanted[1:2]
    with pytest.raises(StartupError, match="line 4: 2 fields"):
        read([*MMLU[:2], ["a", "b"]])
    (lines := tmp_path / "sums.jsonl").write_text(
        json.dumps(GSM8K[0]) + "\r\n\r\n{oops", "utf-8-sig"
    )
    with pytest.raises(StartupError, match="line 3: not JSON"):
        read_questions("gsm8k", lines)


def test_plan_says_what_fits(capsys):
    run("plan", ["--model-path", str(CONFIGS / "Meta-Llama-3-8B"), "--gpu", "H100"])
    assert re.search(
        r"15.0 of 79.2 GiB.*128.0 KiB.*KV pool: +4\d\d,\d+ tokens", capsys.readouterr().out, re.S
    )
    with pytest.raises(SystemExit, match="1"):
        run("plan", ["--model-path", str(CONFIGS / "DeepSeek-V3"), "--gpu", "h100", "--tp", "8"])
    assert "does not fit. These do:\n  --tp 16 --nnodes 2" in capsys.readouterr().out


def test_plan_keeps_a_latent_cache_once_on_the_host(capsys):
    flags = ["--tp", "16", "--max-total-tokens", "65536"]
    run("plan", ["--model-path", str(CONFIGS / "DeepSeek-V3"), *flags])
    size = 3 * 65536 * 61 * 576 * 2 / 16 / 2**30
    assert f"196,608 tokens, {size:.1f} GiB a GPU" in capsys.readouterr().out


def test_check_env_warns_of_an_old_card_and_a_missing_compiler(monkeypatch):
    monkeypatch.setenv("PATH", "")
    faults = " ".join(gpu_faults([SimpleNamespace(name="V100", major=7)], "535"))
    assert "V100 is older" in faults and "C compiler" in faults


@pytest.mark.parametrize(
    "tool", ["bench_serving", "bench_latency", "run_eval", "check_env", "plan"]
)
def test_help_comes_without_torch(tool):
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "finback", tool, "--help"],
        capture_output=True,
        text=True,
    )
    assert done.stdout.startswith("usage: finback ") and not re.search(
        r"\| +torch$", done.stderr, re.M
    )
