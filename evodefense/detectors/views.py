"""Cut a text of any length into the short views that the encoder reads."""

import re
from collections.abc import Callable, Iterator

Tokens = tuple[int, ...]
Tokenize = Callable[[str], Tokens]

WINDOW = 128
_OVERLAP = 32
_MIN_TOKENS = 5
_PARAGRAPH = re.compile(r"\n[ \t]*\n")
_SENTENCE = re.compile(r"(?<=[.!?؟।])[\"')\]]?\s+|(?<=[。！？])|\n")


def windows(tokens: Tokens, overlap: int = _OVERLAP) -> list[Tokens]:
    """Windows that cover every token. The last one is full, so no scrap is judged alone."""
    last = max(len(tokens) - WINDOW, 0)
    starts = [*range(0, last, WINDOW - overlap), last]
    return [tokens[start : start + WINDOW] for start in starts]


def request_views(text: str, tokenize: Tokenize) -> list[Tokens]:
    """The opening window, then each passage and each sentence of a normalised request.

    Sentences are read alone so that an attack scores the same wherever it is buried.
    """
    paragraphs = [
        [tokenize(sentence) for sentence in _SENTENCE.split(paragraph) if sentence.strip()]
        for paragraph in _PARAGRAPH.split(text)
    ]
    sentences = [sentence for paragraph in paragraphs for sentence in paragraph]
    whole = tuple(token for sentence in sentences for token in sentence)
    parts: list[Tokens] = []
    if len(whole) > WINDOW:
        parts += _passages(paragraphs)
    parts += [view for s in sentences if len(s) >= _MIN_TOKENS for view in windows(s)]
    return list(dict.fromkeys([whole[:WINDOW], *parts]))


def _passages(paragraphs: list[list[Tokens]]) -> Iterator[Tokens]:
    """Whole sentences packed into windows, which end with their paragraph unless it is a scrap."""
    passage: Tokens = ()
    for paragraph in paragraphs:
        for sentence in paragraph:
            if len(passage) >= _MIN_TOKENS and len(passage) + len(sentence) > WINDOW:
                yield from windows(passage)
                passage = ()
            passage += sentence
        if len(passage) >= 2 * _MIN_TOKENS:
            yield from windows(passage)
            passage = ()
    if passage:
        yield passage
