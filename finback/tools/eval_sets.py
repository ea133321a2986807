"""GSM8K, MMLU and GPQA: reading their published files, asking, and marking."""

import hashlib
import random
import re
from decimal import Decimal
from pathlib import Path
from typing import NamedTuple

from finback.config import StartupError
from finback.tools.records import Record, hub_file, read_records

LETTERS = "ABCD"
HUB_FILES = {
    "gsm8k": ("openai/gsm8k", "main/test-00000-of-00001.parquet"),
    "mmlu": ("cais/mmlu", "all/test-00000-of-00001.parquet"),
    "gpqa": ("Idavidrein/gpqa", "gpqa_diamond.csv"),
}
CHOICE_TASK = (
    "Reason about this question, then end with a line 'Answer: X', where X is A, B, C or D."
)
NUMBER = re.compile(r"(?:(?<![\w)])-)?\d[\d,]*(?:\.\d+)?")
CHOSEN = re.compile(r"(?i:answer)[\s*]*:[\s*$(\[{]*(?:\\boxed\{)?([A-D])\b")


class Question(NamedTuple):
    text: str
    label: str
    choices: tuple[str, ...] = ()  # the right one is `label`'s
    solution: str = ""
    subject: str = ""

    @property
    def id(self) -> str:
        return hashlib.sha256("\0".join([self.text, *self.choices]).encode()).hexdigest()[:16]

    def shuffled(self, repeat: int) -> "Question":
        order = random.Random(f"{self.id} {repeat}").sample(range(len(LETTERS)), len(LETTERS))
        label = LETTERS[order.index(LETTERS.index(self.label))]
        return self._replace(choices=tuple(self.choices[i] for i in order), label=label)

    def asked(self) -> str:
        if not self.choices:
            return f"Question: {self.text}\nAnswer:"
        listed = "\n".join(
            f"{letter}) {each}" for letter, each in zip(LETTERS, self.choices, strict=True)
        )
        return f"{self.text}\n\n{listed}"

    def prompt(self, shots: list["Question"]) -> str:
        solved = [
            f"{s.asked()}\nAnswer: {s.label}" if s.choices else f"{s.asked()} {s.solution}"
            for s in shots
        ]
        return "\n\n".join([CHOICE_TASK] * bool(self.choices) + solved + [self.asked()])

    def read_answer(self, text: str) -> str | None:
        """The last one given, after any reasoning."""
        found = (CHOSEN if self.choices else NUMBER).findall(text.rpartition("</think>")[2])
        return None if not found else found[-1] if self.choices else _number(found[-1])


def _number(text: str) -> str:
    return format(Decimal(text.replace(",", "")).normalize(), "f")


def _gsm8k(record: Record) -> Question:
    _, mark, label = (solution := record.text("answer")).rpartition("####")
    if not mark or not NUMBER.fullmatch(label.strip()):
        raise record.fault("the answer does not end in '#### NUMBER'")
    return Question(record.text("question"), _number(label.strip()), solution=solution)


def _mmlu(record: Record) -> Question:
    if "choices" in record.values:  # the hub's form
        choices, label = tuple(map(str, record.get("choices", list))), record.text("answer")
        label = dict(zip("0123", LETTERS, strict=True)).get(label, label)
    else:
        choices, label = tuple(map(record.text, LETTERS.lower())), record.text("answer").upper()
    if len(choices) != len(LETTERS) or label not in tuple(LETTERS):
        raise record.fault(f"expected four choices and an answer from A to D, not {label!r}")
    return Question(
        record.text("question"),
        label,
        choices,
        subject=str(record.values.get("subject", "")).strip(),
    )


def _gpqa(record: Record) -> Question:
    keys = ("correct answer", *(f"incorrect answer {number}" for number in (1, 2, 3)))
    return Question(record.text("question"), "A", tuple(map(record.text, keys)))


def _records(path: Path) -> list[Record]:
    """MMLU's own archive has a file without a header for each subject."""
    if not (path.is_dir() or path.name.endswith("_test.csv")):
        return read_records(path)
    if not (files := sorted(path.rglob("*_test.csv")) if path.is_dir() else [path]):
        raise StartupError(f"{path} holds no SUBJECT_test.csv")
    return [
        record._replace(values=record.values | {"subject": file.name.removesuffix("_test.csv")})
        for file in files
        for record in read_records(file, ["question", *LETTERS, "answer"])
    ]


def read_questions(name: str, path: Path | None) -> list[Question]:
    """A question that is given twice counts once."""
    path = path or hub_file(*HUB_FILES[name], "--data-path")
    records = _records(path) if name == "mmlu" else read_records(path)
    questions = map({"gsm8k": _gsm8k, "mmlu": _mmlu, "gpqa": _gpqa}[name], records)
    return list({question.id: question for question in questions}.values())
