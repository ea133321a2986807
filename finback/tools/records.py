"""Data files as people have them: CSV, JSON, JSONL or Parquet, as rows with lower-case keys."""

import json
from pathlib import Path
from typing import Any, NamedTuple

from finback.config import StartupError, read_text
from finback.tools.tables import Columns, read_table


class Record(NamedTuple):
    place: str  # for messages
    values: dict[str, Any]

    def get(self, key: str, kind: type | tuple[type, ...] = (str, int, float)) -> Any:
        if not isinstance(value := self.values.get(key), kind) or value == "":
            raise self.fault(f"{key!r} is missing or of the wrong kind")
        return value

    def text(self, key: str) -> str:
        return str(self.get(key)).strip()

    def fault(self, cause: str) -> StartupError:
        return StartupError(f"{self.place}: {cause}")


def _record(place: str, values: Any) -> Record:
    if not isinstance(values, dict):
        raise StartupError(f"{place}: expected a JSON object")
    return Record(place, {key.strip().lower(): value for key, value in values.items()})


def _json(path: Path, text: str, line: int = 1) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise StartupError(
            f"{path}, line {line + error.lineno - 1}: not JSON: {error.msg}"
        ) from None


def _parquet(path: Path) -> list[Any]:
    try:
        from pyarrow import ArrowException, parquet
    except ImportError:
        raise StartupError(f"reading {path} needs pyarrow: install finback[bench]") from None
    try:
        return parquet.read_table(path).to_pylist()
    except (ArrowException, OSError) as error:
        raise StartupError(f"cannot read {path}: {error}") from None


def read_records(path: Path, columns: Columns | None = None) -> list[Record]:
    """With `columns`, the file may also be a table."""
    suffix = path.suffix.lower()
    text = "" if suffix == ".parquet" else read_text(path)
    opening = text.lstrip()[:1]
    is_table = suffix in (".csv", ".tsv") or not (suffix.startswith(".json") or opening in "[{")
    if columns and opening and is_table:
        rows = read_table(path, text, columns)
        found = [Record(f"{path}, line {line}", cells) for line, cells in rows]
    elif suffix == ".parquet" or opening == "[":
        items = _json(path, text) if text else _parquet(path)
        found = [_record(f"{path}, item {number}", item) for number, item in enumerate(items, 1)]
    else:
        lines = ((number, line) for number, line in enumerate(text.split("\n"), 1) if line.strip())
        found = [
            _record(f"{path}, line {number}", _json(path, line, number)) for number, line in lines
        ]
    if not found:
        raise StartupError(f"{path} holds no data")
    return found


def append_record(path: Path, values: dict[str, Any]) -> None:
    try:
        with path.open("a") as file:
            print(json.dumps(values), file=file)
    except OSError as error:
        raise StartupError(f"cannot write {path}: {error.strerror}") from error


def hub_file(dataset: str, name: str, flag: str) -> Path:
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(dataset, name, repo_type="dataset"))
    except Exception as error:
        cause = str(error).strip().partition("\n")[0]
        raise StartupError(f"give {flag}, as the hub did not give {dataset}: {cause}") from error
