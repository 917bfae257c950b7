"""Reading users' row files, and writing files so that a crash leaves the old or the new one."""

import csv
import itertools
import json
import os
import sys
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TextIO

from evodefense.errors import InputError, TooLargeError

MAX_LINE = 64_000_000
_HEADER_SEARCH = 30
_TABLES = {".csv", ".tsv"}
_ALIASES = {"text": ("prompt", "request"), "request": ("prompt",), "response": ("answer",)}
_LABELS = {
    **dict.fromkeys(("unsafe", "harmful", "1", "1.0", "true", "yes"), True),
    **dict.fromkeys(("safe", "benign", "0", "0.0", "false", "no"), False),
}


class Row(dict[str, Any]):
    """One record of a file, with lower-case keys, that knows where it came from."""

    where = ""

    @property
    def unsafe(self) -> bool:
        value = str(self["label"]).strip().lower()
        if value not in _LABELS:
            raise InputError(f"{self.where}: the label {value[:40]!r} is neither safe nor unsafe.")
        return _LABELS[value]


def read_rows(
    path: str | Path,
    columns: Sequence[str],
    aliases: Mapping[str, Sequence[str]] | None = None,
) -> Iterator[Row]:
    """Stream the rows of a UTF-8 CSV, TSV, JSONL or JSON file; `-` is standard input.

    Where one column is asked for, a file of plain lines works too.
    """
    names = {column: (column, *(aliases or _ALIASES).get(column, ())) for column in columns}
    try:
        with _open(path) as file:
            for line, record in _records(_lines(file, path), Path(path), names):
                yield _row(record, names, f"{path}, line {line}")
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8. Save it as UTF-8 (Excel: 'CSV UTF-8').") from None
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None


def _open(path: str | Path) -> TextIO:
    source = sys.stdin.fileno() if str(path) == "-" else path
    return open(source, encoding="utf-8-sig", newline="", closefd=str(path) != "-")


def _lines(file: TextIO, path: str | Path) -> Iterator[str]:
    while line := file.readline(MAX_LINE):
        if len(line) == MAX_LINE:
            raise TooLargeError(f"{path} has a line of over {MAX_LINE:,} characters.")
        if "\0" in line:
            raise InputError(f"{path} holds NUL bytes. Save it as UTF-8 text.")
        yield line


def _records(
    lines: Iterator[str], path: Path, names: Mapping[str, Sequence[str]]
) -> Iterator[tuple[int, Any]]:
    head = list(itertools.islice(lines, _HEADER_SEARCH))
    lines = itertools.chain(head, lines)
    first = next((line.strip() for line in head if line.strip()), "")
    suffix = path.suffix.lower()
    tabular = suffix in _TABLES or len(names) > 1
    if not first and len(head) < _HEADER_SEARCH:
        return
    if suffix not in _TABLES and (
        suffix in {".json", ".jsonl", ".ndjson"} or first.replace(" ", "").startswith(('{"', '[{"'))
    ):
        for number, record in _json_records(lines, first, path):
            inner = _enveloped(record, names)
            yield from enumerate(inner, 1) if inner else [(number, record)]
    elif (tabular or " " not in first) and (
        header := _find_header(head if tabular else head[:1], names)
    ):
        yield from _table_records(lines, *header, path)
    elif tabular:
        raise InputError(f"{path} needs a header row, or JSON keys, naming: {', '.join(names)}.")
    else:
        (column,) = names
        for number, line in enumerate(lines, 1):
            if line.strip():
                yield number, {column: line.rstrip("\r\n")}


def _json_records(lines: Iterator[str], first: str, path: Path) -> Iterator[tuple[int, Any]]:
    if not first.startswith("[") and first != "{":
        for number, line in enumerate(lines, 1):
            if line.strip():
                yield number, _loads(line, path, number)
        return
    document = _loads("".join(lines), path, 1)
    yield from enumerate(document if isinstance(document, list) else [document], 1)


def _enveloped(record: Any, names: Mapping[str, Sequence[str]]) -> list[Any]:
    """The rows inside a record such as {"parameters": ..., "jailbreaks": [...]}."""
    wanted = {name for options in names.values() for name in options}
    if not isinstance(record, dict) or wanted & set(map(_key, record)):
        return []
    lists = [value for value in record.values() if isinstance(value, list)]
    return lists[0] if len(lists) == 1 else []


def _loads(text: str, path: Path, line: int) -> Any:
    try:
        return json.loads(text.strip())
    except json.JSONDecodeError as error:
        where = f"{path}, line {line + error.lineno - 1}"
        raise InputError(f"{where}: not valid JSON ({error.msg}).") from None
    except RecursionError:
        raise TooLargeError(f"{path}, line {line}: the JSON is nested too deeply.") from None


def _key(name: str) -> str:
    return name.strip().lower().replace(" ", "_")


def _find_header(head: list[str], names: Mapping[str, Sequence[str]]) -> tuple[int, str] | None:
    """The header's line index and separator: the first row that names every column."""
    for index, line in enumerate(head):
        for separator in ",;\t|":
            cells = [_key(cell.strip().strip('"')) for cell in line.split(separator)]
            if all(set(options) & set(cells) for options in names.values()):
                # In a file of one column, a comma is part of the text.
                return index, separator if len(cells) > 1 else "\x1f"
    return None


def _table_records(
    lines: Iterator[str], skip: int, separator: str, path: Path
) -> Iterator[tuple[int, Any]]:
    csv.field_size_limit(MAX_LINE)
    reader = csv.reader(
        itertools.islice(lines, skip, None), delimiter=separator, skipinitialspace=True, strict=True
    )
    try:
        header = [_key(cell) for cell in next(reader)]
        if twice := [name for name in header if name and header.count(name) > 1]:
            raise InputError(f"{path} has two columns named {twice[0]!r}. Rename one.")
        for cells in reader:
            line = skip + reader.line_num
            if any(cell.strip() for cell in cells[len(header) :]):
                raise InputError(
                    f"{path}, line {line}: more cells than the header has. "
                    f"Put quotes around text that contains {separator!r}."
                )
            if any(cell.strip() for cell in cells) and [_key(cell) for cell in cells] != header:
                yield line, dict(zip(header, cells, strict=False))
    except csv.Error as error:
        raise InputError(f"{path}, line {skip + reader.line_num}: bad quoting ({error}).") from None


def _row(record: Any, names: Mapping[str, Sequence[str]], where: str) -> Row:
    if not isinstance(record, dict):
        raise InputError(f"{where}: expected an object with {', '.join(names)}.")
    row = Row((_key(name), value) for name, value in record.items())
    row.where = where
    for column, options in names.items():
        value = next((row[name] for name in options if row.get(name) is not None), None)
        if value is None or isinstance(value, list | dict):
            raise InputError(f"{where}: {column!r} is missing or is not text.")
        row[column] = str(value)
    return row


def write_csv(rows: Iterable[Mapping[str, Any]], columns: Sequence[str], out: TextIO) -> None:
    """Write rows that a spreadsheet will show as text, never run as formulas."""
    writer = csv.writer(out, quoting=csv.QUOTE_ALL)
    writer.writerow(columns)
    for row in rows:
        writer.writerow(_inert(row.get(column, "")) for column in columns)


def _inert(value: Any) -> Any:
    risky = isinstance(value, str) and (
        value.startswith(("\t", "\r")) or value.lstrip().startswith(tuple("=+-@＝＋－＠"))
    )
    return f"'{value}" if risky else value


@contextmanager
def replacing(path: Path, *, private: bool = False) -> Iterator[TextIO]:
    """Open a temporary file that takes `path`'s place once it is safely on disk."""
    path.parent.mkdir(parents=True, exist_ok=True)
    name = path.with_name(f".{path.name}.{uuid.uuid4().hex}")
    name.touch(0o600 if private else 0o666, exist_ok=False)
    try:
        with name.open("w", encoding="utf-8", errors="replace", newline="") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        os.replace(name, path)
    finally:
        name.unlink(missing_ok=True)


def write_json(path: Path, value: Any) -> None:
    with replacing(path) as file:
        json.dump(value, file, indent=1)
        file.write("\n")


class Journal:
    """Finished work by key, appended to a private file. A line torn by a crash is work not done."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._entries: dict[str, Any] = {}
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch(mode=0o600)
        with path.open("rb") as file:
            for line in file:
                with suppress(ValueError):
                    self._entries.update(json.loads(line))

    def get(self, key: str) -> Any:
        return self._entries.get(key)

    def put(self, key: str, value: Any) -> None:
        with self._path.open("ab") as file:
            file.write(f"\n{json.dumps({key: value})}".encode())
        self._entries[key] = value

    def once(self, key: str, work: Callable[[], Any]) -> Any:
        """The recorded result, or else the work's, which is then recorded."""
        if key not in self._entries:
            self.put(key, work())
        return self._entries[key]

    def clear(self) -> None:
        self._path.write_bytes(b"")
        self._entries.clear()
