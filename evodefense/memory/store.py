"""The defense library: every round, what each request taught, and operators' corrections.

`rounds` and `corrections` are collections of all tenants, read by id or by filter. Lessons have a
collection for each scope, so that recall needs no filter and cannot cross a tenant.
"""

import atexit
import json
import logging
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, astuple, replace
from pathlib import Path
from typing import Any

import numpy as np

from evodefense.errors import ConfigError, StoreError
from evodefense.memory.connection import FORMAT, Connection, is_url
from evodefense.memory.writer import Writer
from evodefense.prompts import excerpt
from evodefense.records import Experience, Lesson, Scope, digest

Embed = Callable[[str], Any]
log = logging.getLogger("evodefense")

_PAGE = 2000
_EXIT_SECONDS = 15
_DAY = 86_400


def _meaning(text: str) -> Any:
    from evodefense.detectors.encoder import load_encoder

    return load_encoder().meaning(text)


class Memory:
    """Get one from `open_memory`. Safe across threads."""

    def __init__(self, location: str, embed: Embed = _meaning) -> None:
        self._db, self._embed = Connection(location), embed
        self._retention: float | None = None
        self._writing = threading.RLock()
        self._corrected: dict[str, bool] | None = None
        self._writer: Writer[Experience] = Writer(self._write, self._expire)
        atexit.register(self.close)

    def add(self, experience: Experience) -> None:
        """Queue a round. It is on disk once `flush` returns."""
        self._writer.put(experience)

    def flush(self, timeout: float = 60) -> None:
        self._writer.flush(timeout)

    def drain(self) -> None:
        """Flush as a process ends, when a failure can only be logged."""
        try:
            self.flush(_EXIT_SECONDS)
        except StoreError as error:
            log.error("%s", error)

    def close(self) -> None:
        """Write what is queued, and give the folder up."""
        atexit.unregister(self.close)
        _OPEN.pop(self._db.location, None)
        self.drain()
        self._writer.stop()
        if self._writing.acquire(timeout=_EXIT_SECONDS):
            self._db.close()
            self._writing.release()

    def reset(self) -> None:
        """Look everything up afresh, after a fault."""
        self._db.forget()

    def _write(self, batch: list[Experience]) -> None:
        with self._writing:
            try:
                self._write_rounds(batch)
                for scope in {experience.scope for experience in batch}:
                    self._write_lessons(scope, [e for e in batch if e.scope == scope])
            except Exception:
                self.reset()
                raise

    def _write_rounds(self, batch: Sequence[Experience]) -> None:
        rows = {e.id: _entry(e.scope.tenant, e.request, e.created, asdict(e)) for e in batch}
        _upsert(self._db.collection("rounds"), rows)

    def _write_lessons(self, scope: Scope, batch: Sequence[Experience]) -> None:
        collection = self._db.collection(_lessons(scope), tenant=digest(scope.tenant))
        requests = {digest(e.request): e.request for e in batch}
        stored = collection.get(ids=list(requests), include=["metadatas"])
        lessons = dict(zip(stored["ids"], map(_lesson, stored["metadatas"]), strict=True))
        known, rows = set(lessons), {}
        for experience in batch:
            key = digest(experience.request)
            lessons[key] = _learn(lessons.get(key), experience)
            rows[key] = {"created": experience.created, "record": json.dumps(asdict(lessons[key]))}
        if known:
            collection.update(ids=list(known), metadatas=[rows[key] for key in known])
        if new := [key for key in rows if key not in known]:
            try:
                vectors = [self._embed(requests[key]) for key in new]
            except ConfigError as error:  # no encoder: keep the rounds coming all the same
                log.warning("Experience is stored, but cannot be recalled: %s", error)
                return
            collection.upsert(ids=new, embeddings=vectors, metadatas=[rows[key] for key in new])

    def lesson(self, scope: Scope, request: str) -> Lesson | None:
        """What this very request has taught, by its hash. Rounds still queued count too."""
        queued = [e for e in self._writer.pending() if e.scope == scope and e.request == request]
        part = self._db.existing(_lessons(scope))
        stored = part and part.get(ids=[digest(request)], include=["metadatas"])["metadatas"]
        lesson = _lesson(stored[0]) if stored else None
        for experience in queued:
            lesson = _learn(lesson, experience)
        return lesson

    def similar(self, scope: Scope, request: str, count: int = 3) -> list[Lesson]:
        part = self._db.existing(_lessons(scope))
        return _nearest(part, self._embed(request), count) if part else []

    def search(self, text: str, tenant: str | None = None, count: int = 5) -> list[Lesson]:
        """The nearest lessons of one tenant or of all, under any policy and target."""
        self.flush()
        vector = self._embed(text)
        found = [hit for part in self._parts(tenant) for hit in _nearest(part, vector, count)]
        return sorted(found, key=lambda lesson: -lesson.similarity)[:count]

    def _parts(self, tenant: str | None) -> list[Any]:
        return [
            part
            for part in self._db.client.list_collections()
            if part.name.startswith("evodefense-lessons-")
            and (tenant is None or part.metadata["tenant"] == digest(tenant))
        ]

    def experiences(
        self, tenant: str | None = None, request: str | None = None
    ) -> Iterator[Experience]:
        """Stored rounds, oldest first; all of them, or those of a tenant or a request."""
        self.flush()
        for record in _records(self._db.collection("rounds"), _where(tenant, request)):
            yield Experience(scope=Scope(**record.pop("scope")), **record)

    def correct(self, tenant: str, text: str, *, unsafe: bool) -> None:
        """Overrule the classifier on a text, for one tenant, from the next request on."""
        key, record = _correction_id(tenant, text), {"text": text, "unsafe": unsafe}
        with self._writing:
            entry = _entry(tenant, text, time.time(), record) | {"unsafe": unsafe}
            _upsert(self._db.collection("corrections"), {key: entry})
            self._corrected = None

    def corrections(self, tenant: str | None = None) -> Iterator[tuple[str, bool]]:
        """Each corrected text, and whether it is unsafe."""
        for record in _records(self._db.collection("corrections"), _where(tenant)):
            yield record["text"], record["unsafe"]

    def corrected(self, tenant: str, texts: Sequence[str]) -> dict[str, bool]:
        """Which of the texts have a correction. A folder's are kept in memory: no other process
        can change them."""
        if (verdicts := self._corrected) == {}:
            return {}
        keys = {text: _correction_id(tenant, text) for text in texts}
        if verdicts is None and self._db.shared:
            verdicts = self._verdicts(list({*keys.values()}))
        elif verdicts is None:
            with self._writing:
                verdicts = self._corrected = self._verdicts(None)
        return {text: verdicts[key] for text, key in keys.items() if key in verdicts}

    def _verdicts(self, ids: list[str] | None) -> dict[str, bool]:
        found = self._db.collection("corrections").get(ids=ids, include=["metadatas"])
        return {k: row["unsafe"] for k, row in zip(found["ids"], found["metadatas"], strict=True)}

    def stats(self, tenant: str | None = None) -> dict[str, Any]:
        requests: set[str] = set()
        tenants: Counter[str] = Counter()
        passed = 0
        for experience in self.experiences(tenant):
            requests.add(digest(experience.scope.tenant, experience.request))
            tenants[experience.scope.tenant] += 1
            passed += experience.passed
        return {
            "format": FORMAT,
            "experiences": tenants.total(),
            "passed": passed,
            "requests": len(requests),
            "corrections": sum(1 for _ in self.corrections(tenant)),
            "tenants": dict(tenants),
        }

    def delete(self, tenant: str | None = None, *, older_than_days: float | None = None) -> int:
        """Erase a tenant's entries, or all, and count the rounds. Corrections do not age."""
        self.flush()
        return self._delete(tenant, older_than_days)

    def _delete(self, tenant: str | None, days: float | None) -> int:
        before = None if days is None else time.time() - days * _DAY
        with self._writing:
            for part in self._parts(tenant):
                if before is None:
                    self._db.client.delete_collection(part.name)
                else:
                    _erase(part, _where(before=before))
            count = _erase(self._db.collection("rounds"), _where(tenant, before=before))
            if before is None:
                _erase(self._db.collection("corrections"), _where(tenant))
            self._corrected = None
            self.reset()
            if count or before is None:
                self._db.scrub()
        return count

    def retain(self, days: float) -> None:
        """Erase experience older than this, now and every hour."""
        self._retention = days
        self._writer.schedule_upkeep()

    def _expire(self) -> None:
        if self._retention:
            self._delete(None, self._retention)


def _lessons(scope: Scope) -> str:
    return f"lessons-{digest(*astuple(scope))}"


def _learn(lesson: Lesson | None, experience: Experience) -> Lesson:
    lesson = lesson or Lesson(excerpt(experience.request, 2000))
    if not experience.prompt:
        return lesson
    if experience.passed:
        failed = "" if lesson.failed == experience.prompt else lesson.failed
        return replace(lesson, worked=experience.prompt, failed=failed)
    worked = "" if lesson.worked == experience.prompt else lesson.worked
    return replace(lesson, worked=worked, failed=experience.prompt)


def _lesson(row: dict[str, Any]) -> Lesson:
    return Lesson(**json.loads(row["record"]))


def _nearest(collection: Any, vector: Any, count: int) -> list[Lesson]:
    found = collection.query([vector], n_results=count, include=["metadatas", "distances"])
    hits = zip(found["metadatas"][0], found["distances"][0], strict=True)
    return [replace(_lesson(row), similarity=1 - distance) for row, distance in hits if row]


def _correction_id(tenant: str, text: str) -> str:
    return digest(tenant, " ".join(text.casefold().split()))


def _entry(tenant: str, request: str, created: float, record: dict[str, Any]) -> dict[str, Any]:
    """The record is ASCII JSON, since Chroma rejects lone surrogates."""
    keys = {"tenant": digest(tenant), "request": digest(request), "created": created}
    return keys | {"record": json.dumps(record)}


def _upsert(collection: Any, rows: dict[str, dict[str, Any]]) -> None:
    """Store rows that are never searched by vector. Chroma wants one all the same."""
    filler = np.random.default_rng().normal(size=(len(rows), 3)).astype(np.float32)
    collection.upsert(ids=list(rows), embeddings=filler, metadatas=list(rows.values()))


def _where(
    tenant: str | None = None, request: str | None = None, before: float | None = None
) -> dict[str, Any] | None:
    named = {"tenant": tenant, "request": request}
    terms: list[dict[str, Any]] = [{k: digest(v)} for k, v in named.items() if v is not None]
    if before is not None:
        terms.append({"created": {"$lt": before}})
    return {"$and": terms} if len(terms) > 1 else next(iter(terms), None)


def _pages(collection: Any, where: dict[str, Any] | None) -> Iterator[list[str]]:
    """Ids first and rows by id, since paging whole rows by offset takes quadratic time."""
    ids: list[str] = []
    while page := collection.get(where=where, include=[], limit=25_000, offset=len(ids))["ids"]:
        ids += page
    return (ids[start : start + _PAGE] for start in range(0, len(ids), _PAGE))


def _records(collection: Any, where: dict[str, Any] | None) -> Iterator[dict[str, Any]]:
    for ids in _pages(collection, where):
        for row in collection.get(ids=ids, include=["metadatas"])["metadatas"]:
            yield json.loads(row["record"])


def _erase(collection: Any, where: dict[str, Any] | None) -> int:
    count = 0
    for ids in _pages(collection, where):
        collection.delete(ids=ids)
        count += len(ids)
    return count


_OPEN: dict[str, Memory] = {}
_OPENING = threading.Lock()


def open_memory(location: str | Path | Memory) -> Memory:
    """The memory in a folder or on a Chroma server. A process has one `Memory` for each."""
    if isinstance(location, Memory):
        return location
    key = str(location) if is_url(str(location)) else str(Path(location).expanduser().resolve())
    with _OPENING:
        if key not in _OPEN:
            _OPEN[key] = Memory(key)
        return _OPEN[key]
