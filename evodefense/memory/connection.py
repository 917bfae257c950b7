"""Reaching Chroma: a private folder with a single owner, or a server."""

import importlib
import json
import os
import sqlite3
import threading
from contextlib import closing
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from filelock import FileLock, Timeout

from evodefense.errors import ConfigError, StoreBusyError, StoreError
from evodefense.files import write_json

FORMAT = 1
MARKER = "evodefense-memory.json"
_LOCK_SECONDS = 3


def is_url(location: str) -> bool:
    return location.startswith(("http://", "https://"))


def check_format(found: Any, where: str) -> None:
    if found != FORMAT:
        raise ConfigError(
            f"The memory at {where} has format {found}, and this version reads format {FORMAT}. "
            "Upgrade EvoDefense; the memory was not changed."
        )


class Connection:
    """Connects on first use, so that a server which is down delays nothing."""

    def __init__(self, location: str) -> None:
        # Now, because the first write may come at exit, when Chroma can no longer be imported.
        self._chromadb = importlib.import_module("chromadb")
        self.location = location
        self.shared = is_url(location)
        self._client: Any = None
        self._closed = False
        self._collections: dict[str, Any] = {}
        self._connecting = threading.RLock()
        self._owner = None if self.shared else _own(Path(location))

    @property
    def client(self) -> Any:
        with self._connecting:
            if self._closed:
                raise StoreError("The memory is closed.")
            if self._client is None:
                self._client = self._connect()
            return self._client

    def _connect(self) -> Any:
        chromadb = self._chromadb
        settings = chromadb.Settings(anonymized_telemetry=False)
        if not self.shared:
            return chromadb.PersistentClient(Path(self.location) / "chroma", settings)
        url = urlsplit(self.location)
        secure = url.scheme == "https"
        port = url.port or (443 if secure else 8000)
        return chromadb.HttpClient(url.hostname or "", port, secure, settings=settings)

    def collection(self, name: str, **labels: str) -> Any:
        if (found := self._collections.get(name)) is None:
            found = self.client.get_or_create_collection(
                f"evodefense-{name}",
                metadata={"format": FORMAT, **labels},
                configuration={"hnsw": {"space": "cosine"}},
                embedding_function=None,
            )
            check_format(found.metadata["format"], self.location)
            self._collections[name] = found
        return found

    def existing(self, name: str) -> Any:
        """The collection, or None: reading creates nothing."""
        if name not in self._collections:
            try:
                self.client.get_collection(f"evodefense-{name}", embedding_function=None)
            except self._chromadb.errors.NotFoundError:
                return None
        return self.collection(name)

    def forget(self) -> None:
        """Drop the handles: after a fault or a deletion they may point at nothing."""
        self._collections.clear()

    def scrub(self) -> None:
        """Erase deleted text from a folder, where Chroma leaves it in its log and free pages."""
        if self.shared:
            return
        with self._connecting:
            self._disconnect()
            with closing(sqlite3.connect(Path(self.location) / "chroma/chroma.sqlite3")) as db:
                # The log is needed to rebuild the vector index. Its text has been applied already.
                db.execute(
                    "UPDATE embeddings_queue SET metadata = NULL WHERE seq_id <= ("
                    " SELECT m.seq_id FROM max_seq_id m JOIN segments s ON s.id = m.segment_id"
                    " WHERE s.scope = 'METADATA' AND topic LIKE '%' || s.collection)"
                )
                db.commit()
                db.execute("VACUUM")

    def _disconnect(self) -> None:
        self.forget()
        if self._client is not None:
            self._client.close()
            self._client = None

    def close(self) -> None:
        with self._connecting:
            self._closed = True
            self._disconnect()
        if self._owner:
            self._owner.release()


def _own(folder: Path) -> Any:
    """Two processes that write one folder damage its index without any error, hence the lock."""
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        if not any(folder.iterdir()):
            folder.chmod(0o700)
        lock = FileLock(folder / "owner.lock", mode=0o600, thread_local=False)
        lock.acquire(timeout=_LOCK_SECONDS)
        marker = folder / MARKER
        if not marker.exists():
            write_json(marker, {"format": FORMAT})
        check_format(json.loads(marker.read_text()).get("format"), str(folder))
        os.makedirs(folder / "chroma", mode=0o700, exist_ok=True)
    except Timeout:
        raise StoreBusyError(
            f"Another process is using the memory folder {folder}. To share a memory, start a "
            "Chroma server (`chroma run`) and pass its URL as `memory`."
        ) from None
    except (OSError, json.JSONDecodeError) as error:
        raise ConfigError(f"Cannot use {folder} as a memory folder: {error}") from None
    return lock
