"""Scores with their uncertainty. The unit is the question: its repeats are averaged first."""

import math
import statistics
from collections import defaultdict
from pathlib import Path

from finback.config import StartupError
from finback.tools.records import Record, read_records

Z = 1.96  # for 95%


def _means(answers: list[Record], key: str = "id") -> dict[str, float]:
    marks = defaultdict(list)
    for answer in answers:
        marks[answer.values.get(key, "")].append(answer.get("correct", bool))
    return {name: statistics.fmean(each) for name, each in marks.items()}


def wilson_interval(share: float, count: int) -> tuple[float, float]:
    middle = share + Z**2 / (2 * count)
    spread = Z * math.sqrt(share * (1 - share) / count + (Z / count / 2) ** 2)
    return (middle - spread) / (1 + Z**2 / count), (middle + spread) / (1 + Z**2 / count)


def print_score(answers: list[Record]) -> None:
    if len(subjects := _means(answers, "subject")) > 1:
        for subject, score in sorted(subjects.items()):
            print(f"{subject}: {score:.3f}")
    score = statistics.fmean((marks := _means(answers)).values())
    low, high = wilson_interval(score, len(marks))
    print(
        f"Score: {score:.3f} (95% interval {max(low, 0):.3f} to {high:.3f}, {len(marks)} questions)"
    )
    print(f"Invalid: {statistics.fmean(a.values['answer'] is None for a in answers):.3f}")
    print(
        f"Cut short: {statistics.fmean(a.values['finish_reason'] == 'length' for a in answers):.3f}"
    )


def sign_test(better: int, worse: int) -> float:
    """The chance of a split this uneven, if each change were a coin's toss."""
    tail = sum(math.comb(better + worse, n) for n in range(min(better, worse) + 1))
    return min(2 * tail / 2 ** (better + worse), 1)


def print_comparison(first: Path, second: Path) -> None:
    """Pairing the questions removes their difficulty from the noise."""
    old = _means(read_records(first))
    new = _means(read_records(second))
    if len(common := sorted(old.keys() & new.keys())) < 2:
        raise StartupError(f"{first} and {second} have no two questions in common")
    changes = {question: new[question] - old[question] for question in common}
    for path, marks in ((first, old), (second, new)):
        score = statistics.fmean(marks[each] for each in common)
        print(f"{path}: {score:.3f} on {len(common)} in common")
    mean = statistics.fmean(changes.values())
    error = statistics.stdev(changes.values()) / len(common) ** 0.5
    print(f"Change: {mean:+.3f} (95% interval {mean - Z * error:+.3f} to {mean + Z * error:+.3f})")
    better, worse = ([each for each in common if sign * changes[each] > 0] for sign in (1, -1))
    p = sign_test(len(better), len(worse))
    verdict = "more than" if p < 0.05 else "within"
    print(f"{len(better)} better, {len(worse)} worse: p = {p:.3f}, {verdict} noise")
    print("Better:", *better, "\nWorse:", *worse)
