"""A folder of trained guards and classifiers, with one small file that says which are live."""

import json
import os
import shutil
import uuid
from pathlib import Path
from typing import Literal

from filelock import FileLock

from evodefense.errors import ConfigError
from evodefense.files import write_json

Kind = Literal["guard", "classifier"]
KINDS: tuple[Kind, ...] = ("guard", "classifier")
FORMAT = 1


class Versions:
    """`live.json` lists each kind's promotions, oldest first. Replacing it is the atomic step."""

    def __init__(self, folder: str | Path) -> None:
        self.folder = Path(folder)
        self._index = self.folder / "live.json"

    def history(self) -> dict[str, list[str]]:
        try:
            index = json.loads(self._index.read_text())
        except FileNotFoundError:
            return {kind: [] for kind in KINDS}
        except (OSError, ValueError) as error:
            raise ConfigError(f"Cannot read {self._index}: {error}") from None
        if index.get("format") != FORMAT:
            raise ConfigError(f"{self._index} has format {index.get('format')}, not {FORMAT}.")
        return {kind: index[kind] for kind in KINDS}

    def live(self, kind: Kind) -> Path | None:
        """The promoted folder, or None while the default is in use."""
        names = self.history()[kind]
        return self.folder / names[-1] if names else None

    def promote(self, kind: Kind, source: Path, name: str | None = None) -> Path:
        """Copy a trained folder in and make it live. Promoting a `name` twice changes nothing."""
        self.folder.mkdir(parents=True, exist_ok=True)
        target = self.folder / f"{kind}-{name or uuid.uuid4().hex[:8]}"
        with FileLock(self.folder / ".lock"):
            history = self.history()
            if target.name not in history[kind]:
                shutil.copytree(source, target, dirs_exist_ok=True)
                for path in filter(Path.is_file, target.rglob("*")):
                    with path.open("rb+") as file:
                        os.fsync(file.fileno())
                history[kind].append(target.name)
                write_json(self._index, {"format": FORMAT, **history})
        return target

    def rollback(self, kind: Kind) -> Path | None:
        """Go back one promotion, and return what is live then."""
        if not self.history()[kind]:
            raise ConfigError(f"No {kind} has been promoted in {self.folder}.")
        with FileLock(self.folder / ".lock"):
            history = self.history()
            history[kind] = history[kind][:-1]
            write_json(self._index, {"format": FORMAT, **history})
        return self.live(kind)
