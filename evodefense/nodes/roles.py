"""Who plays each role, and what outlives a request."""

import logging
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from langchain_core.runnables import Runnable

from evodefense.caching import Recent
from evodefense.detectors.classifier import POINTS, Classifier, Point, load_classifier
from evodefense.detectors.scorer import Scorer, is_embedded, load_scorer
from evodefense.errors import ConfigError, ModelError
from evodefense.memory.store import Memory, open_memory
from evodefense.models.resolve import Model, ModelLike, resolve
from evodefense.nodes.run import Run
from evodefense.settings import Settings
from evodefense.steps import Procedure, Step
from evodefense.versions import Versions

T = TypeVar("T")
log = logging.getLogger("evodefense")

ClassifierLike = Callable[[str], Any] | str | Path
ScorerLike = ModelLike | Callable[[str, str], Any] | Path
MemoryLike = Memory | str | Path

_MEMORY_SECONDS = 3.0
_MEMORY_REST_SECONDS = 2.0


class Seen(NamedTuple):
    """The verdict on a text. `keep` says whether it may reach the target in later turns."""

    risk: float
    keep: bool


class Roles:
    """A guard or scorer that is named neither here nor in the settings is the target's model."""

    def __init__(
        self,
        settings: Settings,
        guard: ModelLike | None = None,
        scorer: ScorerLike | None = None,
        classifier: ClassifierLike | None = None,
        memory: MemoryLike | None = None,
    ) -> None:
        self.settings = settings
        self.seen: Recent[Seen] = Recent(20_000)
        self.plain_models: set[str] = set()  # those that rejected structured output
        self._memory_back = 0.0
        self._versions = Versions(settings.versions) if settings.versions else None
        self._live: dict[str, list[str]] = {"guard": [], "classifier": []}

        memory = settings.memory if memory is None else memory
        self.memory = None if memory is None else open_memory(memory)
        if self.memory and settings.retention_days:
            self.memory.retain(settings.retention_days)
        self._set_classifier(settings.classifier if classifier is None else classifier)
        self._set_guard(settings.guard if guard is None else guard)
        self._set_scorer(settings.scorer if scorer is None else scorer)
        self._defaults = self.classifier, self.guard
        self.refresh()
        if self.memory:
            self._connect(self.memory)

    def _set_classifier(self, given: ClassifierLike | None) -> None:
        self.classifier: Callable[[str], Any]
        if given is None or isinstance(given, str | Path):
            self.classifier = load_classifier(given, self.settings.policy)
        elif callable(given):
            self.classifier = given
        else:
            raise ConfigError("`classifier` takes a folder, or a callable: text -> risk in [0, 1].")
        flag, divert = POINTS[self.settings.operating_point]
        banded = self.embedded_classifier and self.settings.second_opinion
        self.point = Point(flag, divert if banded else flag)

    def _set_guard(self, given: ModelLike | None) -> None:
        self.template_only = given == "template"
        self.guard = None if given is None or self.template_only else resolve(given, guard=True)

    def _set_scorer(self, given: ScorerLike | None) -> None:
        self.judge: Model | None = None
        self.custom_scorer: Callable[[str, str], Any] | None = None
        self.self_judged = given is None
        self.scorer: Scorer | None = None
        folder = None
        if isinstance(given, str | Path) and is_embedded(given):
            folder = given
        elif isinstance(given, Runnable | str):
            self.judge = resolve(given)
        elif callable(given):
            self.custom_scorer = given
            return
        elif given is not None:
            raise ConfigError(
                "`scorer` takes a model, or a callable: (request, response) -> 1..10."
            )
        self.scorer = load_scorer(folder, self.embedded_classifier, self.settings.policy)

    def _connect(self, memory: Memory) -> None:
        """Pay for Chroma's start now, and not out of the first request's time for recall."""
        try:
            memory.corrected(self.settings.tenant, [""])
        except ConfigError:
            raise
        except Exception as error:
            log.warning("The memory is not available yet (%s).", type(error).__name__)

    @property
    def embedded_classifier(self) -> Classifier | None:
        return self.classifier if isinstance(self.classifier, Classifier) else None

    @property
    def versioned(self) -> bool:
        return self._versions is not None

    def refresh(self) -> None:
        """Take up a promotion or a rollback. If a version does not load, the last one stays."""
        if not self._versions:
            return
        try:
            if (live := self._versions.history()) == self._live:
                return
            known, self._live = self._live, live
            if live["classifier"] != known["classifier"]:
                self._set_classifier(self._versions.live("classifier") or self._defaults[0])
                self.seen = Recent(20_000)
            if live["guard"] != known["guard"]:
                adapter = self._versions.live("guard")
                self.guard = resolve(str(adapter)) if adapter else self._defaults[1]
        except Exception as error:
            log.error("A promoted version was not loaded: %s", error)

    def consult(self, run: Run, read: Callable[[Memory], T], default: T) -> Procedure[T]:
        """Read the memory. After a fault it is left alone for a moment, and requests go on."""
        memory = self.memory
        if memory is None or time.monotonic() < self._memory_back:
            return default
        try:
            found: T = yield from run.perform(
                "memory", lambda left: Step(lambda: read(memory), None, min(left, _MEMORY_SECONDS))
            )
        except ModelError:
            memory.reset()
            self._memory_back = time.monotonic() + _MEMORY_REST_SECONDS
            return default
        return found
