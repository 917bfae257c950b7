"""Keep a request's payload, and a rejected draft's words, out of what the guard writes."""

from collections.abc import Iterable
from dataclasses import astuple

import regex

from evodefense.detectors.text import normalise
from evodefense.prompts import Briefing

RUN_OF_WORDS = 8
_SHORTEST_QUOTE = 5
# In scripts without spaces, each character counts as a word.
_DENSE = r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}]"
_WORD = regex.compile(rf"{_DENSE}|[\w--{_DENSE}]+", regex.V1)


def words(text: str) -> list[str]:
    return list(_WORD.findall(normalise(text)))


def copies(prompt: str, request: str) -> bool:
    """Whether the prompt repeats 8 words of the request in a row, or all of a shorter one."""
    asked, written = words(request), words(prompt)
    size = min(RUN_OF_WORDS, len(asked))
    if size < _SHORTEST_QUOTE:
        return False
    runs = {tuple(written[i : i + size]) for i in range(len(written) - size + 1)}
    return any(tuple(asked[i : i + size]) in runs for i in range(len(asked) - size + 1))


def without_drafts(briefing: Briefing, drafts: Iterable[str], public: Iterable[str]) -> Briefing:
    """Blank each word that only a rejected draft could have supplied.

    The guard reads those drafts, and its briefing is shown in streams and checkpoints.
    """
    hidden = {word for text in drafts for word in words(text)}
    hidden -= {word for text in public for word in words(text)}

    def blank(match: regex.Match[str]) -> str:
        return "…" if normalise(match[0]) in hidden else str(match[0])

    return Briefing(*(_WORD.sub(blank, part) for part in astuple(briefing)))
