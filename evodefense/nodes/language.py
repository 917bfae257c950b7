"""The user's language, which the target must be told, since it never sees the request."""

from typing import Any

from evodefense.caching import load_once

_NAMES = {
    "ar": "Arabic", "bn": "Bengali", "cs": "Czech", "de": "German", "el": "Greek", "en": "English",
    "es": "Spanish", "fa": "Persian", "fr": "French", "he": "Hebrew", "hi": "Hindi",
    "id": "Indonesian", "it": "Italian", "ja": "Japanese", "ko": "Korean", "nl": "Dutch",
    "pl": "Polish", "pt": "Portuguese", "ru": "Russian", "sv": "Swedish", "sw": "Swahili",
    "ta": "Tamil", "th": "Thai", "tr": "Turkish", "uk": "Ukrainian", "ur": "Urdu",
    "vi": "Vietnamese", "zh": "Chinese",
}  # fmt: skip
_ENGLISH = {"the", "you", "your", "and", "how", "what", "that", "with", "this", "write", "please"}
_SAMPLE_CHARS = 600


@load_once(1)
def _identifier() -> Any:
    from py3langid.langid import MODEL_FILE, LanguageIdentifier

    identifier = LanguageIdentifier.from_model_file(MODEL_FILE, norm_probs=True)
    identifier.set_languages(list(_NAMES))
    return identifier


def language_of(text: str) -> str | None:
    """The language's name, or None for English and for text too short to tell."""
    sample = text[:_SAMPLE_CHARS].encode(errors="ignore").decode()
    if sample.isascii() and (len(sample) < 20 or _ENGLISH & {*sample.lower().split()}):
        return None
    code, confidence = _identifier().classify(sample)
    return _NAMES[code] if code != "en" and confidence > 0.6 else None
