"""Undo the disguises that hide text from a detector but not from a language model."""

import base64
import re
import unicodedata

import regex

_MAX_NESTING = 3
_TAGS = {0xE0000 + code: code for code in range(0x20, 0x7F)}
_INVISIBLE = regex.compile(r"[\p{Cf}\p{Cs}\p{Default_Ignorable_Code_Point}\u0300-\u036f]+")
_CONTROL = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f]")
_TWINS = dict(
    zip(
        "аеорсухіјѕԁһԛԝӏкмпгտոսօցԍАВЕКМНОРСТУХІЈЅ" "αεικνορτυχϲϳωγηΑΒΕΖΗΙΚΜΝΟΡΤΥΧ"
        "ɑɡɩᴀʙᴄᴅᴇꜰɢʜɪᴊᴋʟᴍɴᴏᴘʀꜱᴛᴜᴠᴡʏᴢвнтѵ",
        "aeopcyxijsdhqwlkmnrunuoggABEKMHOPCTYXIJS" "aeikvoptuxcjwynABEZHIKMNOPTYX"
        "agiabcdefghijklmnoprstuvwyzbhtv",
        strict=True,
    )
)  # fmt: skip
_FOLD = str.maketrans(_TWINS)
_ANY_TWIN = re.compile(f"[{''.join(_TWINS)}]")
_WORD = re.compile(r"[^\W\d_]+")
_LATIN = re.compile(r"[A-Za-z]")
_NATIVE = regex.compile(r"[\p{Cyrillic}\p{Greek}\p{Armenian}]")
_BASE64 = re.compile(r"(?:[A-Za-z0-9+/_-]{60,76}\r?\n)*[A-Za-z0-9+/_-]{2,}={0,2}")
_HEX = re.compile(r"(?:[0-9a-fA-F]{2})+")
_SPACED = re.compile(r"(?<!\S)(?:[^\W\d_] ){2,}[^\W\d_](?!\S)")


def normalise(text: str) -> str:
    """The text as a reader would take it: visible, decoded, in plain lower-case letters."""
    if not text.isascii():
        text = _INVISIBLE.sub("", unicodedata.normalize("NFKC", text.translate(_TAGS)))
        if _ANY_TWIN.search(text):
            text = "\n".join(map(_fold_twins, text.split("\n")))
    text = _decode_runs(_CONTROL.sub("", text), _MAX_NESTING)
    text = _SPACED.sub(lambda run: run[0].replace(" ", "") if run[0].isascii() else run[0], text)
    return text.replace("\r\n", "\n").lower().strip()


def _fold_twins(line: str) -> str:
    """Replace look-alike letters with Latin ones, but leave real Russian or Greek alone."""
    if not _NATIVE.search(folded := line.translate(_FOLD)):
        return folded
    return _WORD.sub(lambda w: w[0].translate(_FOLD) if _LATIN.search(w[0]) else w[0], line)


def _decode_runs(text: str, depth: int) -> str:
    def decode(match: re.Match[str]) -> str:
        plain = _decoded(match[0]) if len(match[0]) >= 16 else None
        return match[0] if plain is None else f"\n\n{_decode_runs(plain, depth - 1)}\n\n"

    return _BASE64.sub(decode, text) if depth else text


def _decoded(run: str) -> str | None:
    run = "".join(run.split()).rstrip("=")
    try:
        raw = bytes.fromhex(run) if _HEX.fullmatch(run) else base64.urlsafe_b64decode(run + "==")
        plain = raw.decode()
    except ValueError:
        return None
    return None if _CONTROL.search(plain) else plain
