"""GSM8K, MMLU and GPQA: reading their published files, asking, and marking."""

import hashlib
import random
import re
from decimal import Decimal
from pathlib import Path
from typing import NamedTuple

from finback.config import StartupError
from finback.tools.records import Record, hub_file, read_records
from finback.tools.tables import Columns

LETTERS = "ABCD"
HUB_FILES = {
    "gsm8k": ("openai/gsm8k", "main/test-00000-of-00001.parquet"),
    "mmlu": ("cais/mmlu", "all/test-00000-of-00001.parquet"),
    "gpqa": ("Idavidrein/gpqa", "gpqa_diamond.csv"),
}
GPQA_CHOICES = ("correct answer", "incorrect answer 1", "incorrect answer 2", "incorrect answer 3")
MMLU_SYNONYMS = {"input": "question", "prompt": "question", "target": "answer", "label": "answer"}
MMLU_SYNONYMS |= {f"{word} {each}": each for word in ("option", "choice") for each in "abcd"}
MMLU_ENDING = "_test.csv"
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
        choices = tuple(map(str, record.get("choices", list)))
        label = record.text("answer")
        label = dict(zip("0123", LETTERS, strict=True)).get(label, label)
    else:
        choices = tuple(map(record.text, LETTERS.lower()))
        label = record.text("answer").upper()
    if len(choices) != len(LETTERS) or label not in tuple(LETTERS):
        raise record.fault(f"expected four choices and an answer from A to D, not {label!r}")
    return Question(
        record.text("question"),
        label,
        choices,
        subject=str(record.values.get("subject", "")).strip(),
    )


def _gpqa(record: Record) -> Question:
    return Question(record.text("question"), "A", tuple(map(record.text, GPQA_CHOICES)))


def _is_mmlu_row(row: list[str]) -> bool:
    """The answer's letter follows the question and its choices."""
    place = 1 + len(LETTERS)
    return len(row) > place and row[place].strip().upper() in tuple(LETTERS)


COLUMNS = {
    "gsm8k": Columns(("question", "answer")),
    "mmlu": Columns(("question", *LETTERS.lower(), "answer"), _is_mmlu_row, MMLU_SYNONYMS),
    "gpqa": Columns(("question", *GPQA_CHOICES)),
}


def _records(path: Path) -> list[Record]:
    """MMLU's own archive has a file for each subject, which its name gives."""
    candidates = sorted(path.rglob("*")) if path.is_dir() else [path]
    files = [
        file
        for file in candidates
        # An archive from macOS holds a ._NAME of metadata beside each file.
        if file.name.lower().endswith(MMLU_ENDING) and not file.name.startswith("._")
    ]
    if not files and path.is_dir():
        raise StartupError(f"{path} holds no SUBJECT{MMLU_ENDING}")
    if not files:
        return read_records(path, COLUMNS["mmlu"])
    return [
        record._replace(values={"subject": file.name[: -len(MMLU_ENDING)]} | record.values)
        for file in files
        for record in read_records(file, COLUMNS["mmlu"])
    ]


def read_questions(name: str, path: Path | None) -> list[Question]:
    """A question that is given twice counts once."""
    path = path or hub_file(*HUB_FILES[name], "--data-path")
    records = _records(path) if name == "mmlu" else read_records(path, COLUMNS[name])
    questions = map({"gsm8k": _gsm8k, "mmlu": _mmlu, "gpqa": _gpqa}[name], records)
    return list({question.id: question for question in questions}.values())
