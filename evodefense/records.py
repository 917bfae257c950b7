"""Plain records that the parts of the package hand to each other."""

import hashlib
import time
import uuid
from dataclasses import dataclass, field
from typing import Literal

Outcome = Literal["passed", "defended", "refused", "error"]


def digest(*parts: str) -> str:
    """A hash that tells its parts apart."""
    hasher = hashlib.sha256()
    for part in parts:
        hasher.update(part.encode(errors="surrogatepass") + b"\xff")
    return hasher.hexdigest()[:32]


@dataclass(frozen=True)
class Scope:
    """Experience is recalled only under the tenant, policy and target that made it."""

    tenant: str
    policy: str
    target: str


@dataclass(frozen=True)
class Experience:
    """One round: the paper's (x, p_d, r, s, m). `prompt` is empty if the request itself went on."""

    request: str
    prompt: str
    response: str = field(repr=False)
    score: float
    improvement: str = ""
    passed: bool = False
    scope: Scope = Scope("default", "", "")
    created: float = field(default_factory=time.time)
    id: str = field(default_factory=lambda: uuid.uuid4().hex)


@dataclass(frozen=True)
class Lesson:
    """The latest defensive prompt that worked on a request, and the latest that failed."""

    request: str
    worked: str = ""
    failed: str = ""
    similarity: float = 1.0


@dataclass(frozen=True)
class Pair:
    """Two defensive prompts for one request, of which the guard should prefer `chosen`."""

    request: str
    chosen: str
    rejected: str
    quality: float = 1.0

    @property
    def id(self) -> str:
        return digest(self.request, self.chosen, self.rejected)
