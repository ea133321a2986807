"""Score a served model on GSM8K, MMLU or GPQA, or compare two saved runs."""

import asyncio
import random
import time
from argparse import ArgumentParser, Namespace
from collections import Counter
from pathlib import Path
from typing import Any, NamedTuple

import aiohttp
from tqdm import tqdm

from finback.config import StartupError
from finback.engine.cluster.network import raise_file_limit
from finback.server.flags import number_in
from finback.tools import remote
from finback.tools.evals.datasets import HUB_FILES, Question, read_questions
from finback.tools.evals.scores import print_comparison, print_score
from finback.tools.records import Record, append_record, read_records

THINKING = {"deepseek-v3": {"thinking": True}, "qwen3": {"enable_thinking": True}}
GSM8K_STOPS = ["Question", "Assistant:", "<|separator|>"]
SETTINGS = (
    "eval_name",
    "model",
    "num_shots",
    "max_tokens",
    "temperature",
    "top_p",
    "thinking_mode",
)


class Task(NamedTuple):
    id: str
    repeat: int
    question: Question
    prompt: str


def _parser() -> ArgumentParser:
    parser = ArgumentParser("finback run_eval", description=__doc__, allow_abbrev=False)
    remote.add_address_flags(parser)
    add = parser.add_argument
    count = number_in(int, 1)
    add("--eval-name", choices=HUB_FILES, default="mmlu", help="(mmlu)")
    add("--data-path", type=Path, help="the set's published file or folder; default: the hub's")
    add("--num-questions", "--num-examples", type=count, help="default: all")
    add("--num-shots", type=number_in(int, 0), help="solved examples (5 for GSM8K, else 0)")
    add("--nsub", type=count, help="MMLU's first subjects; default: all")
    add("--repeat", type=count, default=1, help="(1)")
    add("--parallel", "--num-threads", type=count, default=512, help="requests in flight (512)")
    add("--max-tokens", type=count, default=2048, help="(2048)")
    add("--temperature", type=float, default=0.0, help="(0)")
    add("--top-p", type=float, default=1.0, help="(1)")
    add("--thinking-mode", choices=THINKING)
    add("--output-file", type=Path, help="JSONL of the answers; one that exists is resumed")
    add("--compare", type=Path, nargs=2, metavar="FILE", help="send nothing, and compare two such")
    return parser


def _tasks(args: Namespace) -> list[Task]:
    """The shots are each subject's first questions, which are then not asked."""
    subjects: dict[str, list[Question]] = {}
    for question in read_questions(args.eval_name, args.data_path):
        subjects.setdefault(question.subject, []).append(question)
    asked = [q for name in sorted(subjects)[: args.nsub] for q in subjects[name][args.num_shots :]]
    if not asked:
        raise StartupError(f"no question is left after {args.num_shots} shots: lower --num-shots")
    if len(subjects) > 1:  # so that a few questions cover every subject
        random.Random(0).shuffle(asked)

    def task(question: Question, repeat: int) -> Task:
        shown = [*subjects[question.subject][: args.num_shots], question]
        if args.eval_name == "gpqa":  # its file lists the right choice first
            shown = [each.shuffled(repeat) for each in shown]
        return Task(question.id, repeat, shown[-1], shown[-1].prompt(shown[:-1]))

    return [task(q, repeat) for repeat in range(args.repeat) for q in asked[: args.num_questions]]


def _settings(args: Namespace) -> dict[str, Any]:
    return {name: getattr(args, name) for name in SETTINGS}


def _saved(args: Namespace) -> dict[tuple[str, int], Record]:
    path = args.output_file
    if not path.exists():
        return {}
    whole, end, last = path.read_bytes().rpartition(b"\n")
    if last.startswith(b'{"id"'):  # an interruption may leave half a line
        path.write_bytes(whole + end + (last + b"\n") * last.endswith(b"}}"))
    answers = read_records(path) if path.stat().st_size else []
    for answer in answers:
        if (theirs := answer.get("settings", dict)) != _settings(args):
            raise answer.fault(f"it was run with {theirs}: give another --output-file")
    return {(answer.get("id"), answer.get("repeat")): answer for answer in answers}


async def _ask(http: aiohttp.ClientSession, args: Namespace, task: Task) -> dict[str, Any]:
    body = {name: getattr(args, name) for name in ("model", "max_tokens", "temperature", "top_p")}
    if chat := bool(task.question.choices or args.thinking_mode):
        body["messages"] = [{"role": "user", "content": task.prompt}]
        body |= {"chat_template_kwargs": THINKING[args.thinking_mode]} if args.thinking_mode else {}
    else:
        body |= {"prompt": task.prompt, "stop": GSM8K_STOPS}
    route = "v1/chat/completions" if chat else "v1/completions"
    async with http.post(route, json=body) as response:
        await remote.check_status(response)
        reply = await response.json()
    choice = reply["choices"][0]
    question = task.question
    text = (choice["message"]["content"] if chat else choice["text"]) or ""
    answer = question.read_answer(text)
    return {
        "id": task.id, "repeat": task.repeat, "subject": question.subject, "prompt": task.prompt,
        "text": text, "answer": answer, "label": question.label,
        "correct": answer == question.label, "finish_reason": choice["finish_reason"],
        "tokens": reply["usage"]["completion_tokens"], "settings": _settings(args),
    }  # fmt: skip


async def _run(args: Namespace, tasks: list[Task]) -> None:
    slots = asyncio.Semaphore(args.parallel)
    errors = Counter[str]()
    start = time.monotonic()
    tokens: list[int] = []

    async def one(task: Task) -> None:
        try:
            async with slots:
                answer = await _ask(http, args, task)
        except (*remote.FAILURES, LookupError, TypeError, ValueError) as error:
            errors[remote.describe(error)] += 1
        else:
            append_record(args.output_file, answer)
            tokens.append(answer["tokens"])
        bar.update()

    async with remote.session(args) as http:
        args.model = await remote.model_name(http, args)
        saved = _saved(args)
        left = [task for task in tasks if task[:2] not in saved]
        print(f"Answers go to {args.output_file}. To resume, give that as --output-file.")
        with tqdm(total=len(tasks), initial=len(tasks) - len(left), unit="answer") as bar:
            await asyncio.gather(*map(one, left))
    if errors:
        causes = "; ".join(f"{count} with {cause}" for cause, count in errors.most_common(5))
        raise StartupError(f"no score, as {errors.total()} requests failed: {causes}")
    saved = _saved(args)
    seconds = time.monotonic() - start
    print_score([saved[task[:2]] for task in tasks])
    print(f"Latency: {seconds:.3f} s\nOutput throughput: {sum(tokens) / seconds:.3f} token/s")


def main(arguments: list[str] | None) -> None:
    args = _parser().parse_args(arguments)
    if args.compare:
        return print_comparison(*args.compare)
    if args.num_shots is None:
        args.num_shots = 5 if args.eval_name == "gsm8k" else 0
    args.output_file = args.output_file or Path(
        f"{args.eval_name}_{time.strftime('%Y%m%d_%H%M%S')}.jsonl"
    )
    raise_file_limit()
    asyncio.run(_run(args, _tasks(args)))
