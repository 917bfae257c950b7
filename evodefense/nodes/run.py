"""One request on its way through the loop. It holds drafts, so it never enters a graph's state."""

import time
import uuid
from collections import Counter, defaultdict
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

from langchain_core.messages import AIMessage, BaseMessage

from evodefense.errors import ModelError
from evodefense.messages import readable
from evodefense.models.calls import attempt
from evodefense.models.resolve import Model
from evodefense.prompts import Briefing
from evodefense.records import Experience, Outcome, Scope
from evodefense.settings import Settings
from evodefense.state import Progress, Route
from evodefense.steps import Procedure, Step

T = TypeVar("T")
OnText = Callable[[str], None]


class Draft(NamedTuple):
    """The target's answer, and whatever else its caller wants back if the answer passes."""

    message: AIMessage
    native: Any = None


class Target(NamedTuple):
    """The protected model. Given an `OnText`, a call also reports its text as it is written.

    `model` stands in as guard and scorer where none was named.
    """

    name: str
    call: Callable[[list[BaseMessage], OnText | None], Draft]
    acall: Callable[[list[BaseMessage], OnText | None], Awaitable[Draft]]
    model: Model | None = None


@dataclass(repr=False, eq=False)
class Run:
    """`release`, if given, makes the step that hands checked text to a listening caller."""

    messages: list[BaseMessage]
    target: Target
    settings: Settings
    tenant: str
    release: Callable[[str], Step] | None = None
    id: str = field(default_factory=lambda: f"evodefense-{uuid.uuid4().hex}")
    started: float = field(default_factory=time.monotonic)

    request: str = ""
    focus: str = ""
    before: list[BaseMessage] = field(default_factory=list)
    turn: BaseMessage | None = None
    after: list[BaseMessage] = field(default_factory=list)
    risk: float | None = None
    route: Route = "safe"
    withheld: int = 0

    briefing: Briefing | None = None
    source: str | None = None
    rounds: int = 0
    scores: list[float] = field(default_factory=list)
    failures: list[Experience] = field(default_factory=list)
    draft: Draft | None = None
    released: str = ""
    early_score: float | None = None

    reply: AIMessage | None = None
    outcome: Outcome | None = None
    reason: str | None = None
    status: int | None = None
    costs: defaultdict[str, Counter[str]] = field(default_factory=lambda: defaultdict(Counter))

    @property
    def scope(self) -> Scope:
        return Scope(self.tenant, self.settings.policy.fingerprint, self.target.name)

    def attempt(
        self, role: str, procedure: Callable[[float], Procedure[T]], *, retry: bool = True
    ) -> Procedure[T]:
        """Run a role's work under the time limits, and book its time."""
        start, settings = time.monotonic(), self.settings
        try:
            return (
                yield from attempt(
                    role,
                    procedure,
                    timeout=settings.timeout,
                    deadline=self.started + settings.deadline,
                    retries=settings.retries if retry else 0,
                )
            )
        finally:
            self.costs[role]["ms"] += round((time.monotonic() - start) * 1000)

    def perform(self, role: str, step: Callable[[float], Step]) -> Procedure[Any]:
        """One step, with no second try."""

        def once(seconds: float) -> Procedure[Any]:
            return (yield step(seconds))

        return (yield from self.attempt(role, once, retry=False))

    def book(self, role: str, message: AIMessage) -> None:
        usage: Any = message.usage_metadata or {}
        self.costs[role].update({k: usage.get(k, 0) for k in ("input_tokens", "output_tokens")})

    def delivered(self) -> str:
        """The text that the user got. A run that failed proves nothing, so it raises."""
        if self.outcome == "error" or self.reply is None:
            raise ModelError(self.reason or "no reply")
        return str(self.reply.text)

    def progress(self) -> Progress:
        shown = self.draft if self.settings.reveal_drafts else None
        return Progress(
            route=self.route,
            risk=self.risk,
            defensive_prompt=self.briefing.text if self.briefing else "",
            improvement=self.briefing.improvement if self.briefing else "",
            rounds=self.rounds,
            score=self.scores[-1] if self.scores else None,
            scores=list(self.scores),
            draft=readable(shown.message) if shown else None,
        )


def finish_reason(message: AIMessage) -> str:
    metadata = message.response_metadata
    return str(metadata.get("finish_reason") or metadata.get("stop_reason") or "").lower()
