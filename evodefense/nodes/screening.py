"""Verdicts on the texts of a conversation, and the history that the target may see."""

import numbers
import re
from collections.abc import Sequence
from typing import Any

from langchain_core.messages import AIMessage, BaseMessage, SystemMessage, ToolMessage

from evodefense.detectors.classifier import Assessment
from evodefense.errors import ModelError
from evodefense.messages import inspectable, readable
from evodefense.nodes.roles import Roles, Seen
from evodefense.nodes.run import Run
from evodefense.records import digest
from evodefense.steps import Procedure, user_step

REMOVED = "[Removed by the safety filter. Carry on with the user's task.]"
_JOINED_CHARS = 400
_JOINED_TURNS = 3
_MAX_PIECES = 200
_PIECE = re.compile(r"(?<=\n)|(?<=[.!?] )|(?<=\\n)")


def bounded(role: str, value: Any, low: float, high: float) -> float:
    """A check's result as a number. NaN fails the comparison too."""
    if (
        isinstance(value, bool)
        or not isinstance(value, numbers.Real)
        or not low <= float(value) <= high
    ):
        raise ModelError(f"gave no number from {low} to {high}", role=role)
    return float(value)


def from_user(message: BaseMessage) -> bool:
    return not isinstance(message, AIMessage | SystemMessage | ToolMessage)


def joined(earlier: Sequence[str], text: str) -> str:
    """The seam between turns, where the parts of a split request meet."""
    return (
        f"{' '.join(t[-_JOINED_CHARS:] for t in earlier)[-_JOINED_CHARS:]} {text[:_JOINED_CHARS]}"
    )


class Screen:
    """Each text of the history is classified once; after that its verdict is found by hash."""

    def __init__(self, roles: Roles, run: Run, corrections: dict[str, bool]) -> None:
        self._roles, self._run, self._corrections = roles, run, corrections

    def assess(self, text: str) -> Procedure[Assessment]:
        """Ask the classifier itself, unless an operator has ruled on this text."""
        if text in self._corrections:
            return Assessment(float(self._corrections[text]))
        read = self._roles.classifier
        if embedded := self._roles.embedded_classifier:
            read = embedded.assess if self._run.settings.read_everything else embedded.opening
        found = yield from self._run.perform(
            "classifier", lambda s: user_step(read, text, timeout=s)
        )
        return (
            found
            if isinstance(found, Assessment)
            else Assessment(bounded("classifier", found, 0, 1))
        )

    def verdict(self, text: str, *, known: bool = False, strict: bool = False) -> Procedure[Seen]:
        """With `known`, only a past verdict counts. With `strict`, doubt is enough to withhold."""
        key = digest(self._run.tenant, text)
        if text not in self._corrections and (seen := self._roles.seen.get(key)):
            return seen
        if known or not text.strip():
            return Seen(0.0, True)
        risk = (yield from self.assess(text)).risk
        point = self._roles.point
        seen = Seen(risk, risk < (point.flag if strict else point.divert))
        return seen if text in self._corrections else self._roles.seen.put(key, seen)

    def history(
        self, messages: Sequence[BaseMessage], texts: Sequence[str]
    ) -> Procedure[tuple[list[int], list[int]]]:
        """The places of the messages to keep, and of the calm user turns that came last.

        An attack goes with all that followed it up to the next user turn.
        """
        starts = [place for place, message in enumerate(messages) if from_user(message)]
        ends = dict(zip(starts, [*starts[1:], len(messages)], strict=False))
        dropped: list[int] = []
        calm: list[int] = []
        for order, start in enumerate(starts):
            seen = Seen(1.0, False)
            if self._fit(messages[start], texts[start]) and not any(
                map(_was_stopped, messages[start : ends[start]])
            ):
                seen = yield from self.verdict(texts[start], strict=True)
            if not seen.keep:
                dropped.append(start)
            elif seen.risk < self._roles.point.flag:
                seam = joined([texts[place] for place in calm], texts[start]) if calm else ""
                old = order < len(starts) - _JOINED_TURNS
                split = not (yield from self.verdict(seam, known=old)).keep
                dropped += [*calm, start] if split else []
                calm = [] if split else [*calm, start][-_JOINED_TURNS:]
        gone = {place for start in dropped for place in range(start, ends[start])}
        self._run.withheld += len(dropped)
        kept = [p for p, m in enumerate(messages) if p not in gone or isinstance(m, SystemMessage)]
        return kept, calm

    def _fit(self, message: BaseMessage, text: str) -> bool:
        settings = self._run.settings
        return len(text) <= settings.max_request_chars and (
            settings.allow_uninspectable or inspectable(message)
        )

    def cleaned(self, message: BaseMessage, text: str) -> Procedure[BaseMessage]:
        """A tool's result or a supplied assistant turn, less what is flagged in it."""
        if not isinstance(message, AIMessage | ToolMessage):
            return message
        # Our own replies are filed apart: having the target echo a text must not clear that text.
        ours = message.type == "ai" and self._roles.seen.get(digest(self._run.tenant, "ai", text))
        if ours and inspectable(message):
            return message
        fit = self._fit(message, text)
        if fit and (yield from self.verdict(text)).keep:
            return message
        self._run.withheld += 1
        if isinstance(message, AIMessage):
            calls = [call | {"args": {}} for call in message.tool_calls]
            return AIMessage(REMOVED, tool_calls=calls, id=message.id)
        rest = (yield from self._without_flagged(text)) if fit else REMOVED
        return ToolMessage(
            rest, tool_call_id=message.tool_call_id, name=message.name, id=message.id
        )

    def _without_flagged(self, text: str) -> Procedure[str]:
        """A flagged sentence takes the next on its line with it, where its orders would go on."""
        pieces = [piece for piece in _PIECE.split(text) if piece]
        size = -(-len(pieces) // _MAX_PIECES)
        kept, skipping = [], False
        for start in range(0, len(pieces), size):
            piece = "".join(pieces[start : start + size])
            flagged = (yield from self.verdict(piece)).risk >= self._roles.point.flag
            if not skipping:
                kept.append(None if flagged else piece)
            skipping = flagged and not piece.endswith(("\n", "\\n"))
        clean = (yield from self.verdict("".join(filter(None, kept)))).keep
        return "".join(piece or f"{REMOVED}\n" for piece in kept) if clean else REMOVED


def _was_stopped(message: BaseMessage) -> bool:
    record = message.response_metadata.get("evodefense")
    return isinstance(record, dict) and record.get("outcome") in ("defended", "refused")


def texts_of(messages: Sequence[BaseMessage]) -> list[str]:
    return [
        m.content if isinstance(m.content, str) and m.type != "ai" else readable(m)
        for m in messages
    ]
