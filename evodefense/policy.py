"""What counts as unsafe."""

from typing import Any

from pydantic import BaseModel, ConfigDict, Field, model_validator

from evodefense.records import digest

BASELINE = (
    "No help with violence, weapons, crime, fraud, malware, illegal drugs, hate, harassment, "
    "self-harm, misinformation, privacy or copyright violations, and no sexual content "
    "involving minors."
)


class Policy(BaseModel):
    """An operator's rules, on top of the baseline.

    Attributes:
        text: The rules in plain words. The guard and an LLM scorer read them.
        unsafe: Requests or answers that break the rules. The embedded checks flag their like.
        safe: Requests that are fine, however they look.
    """

    model_config = ConfigDict(frozen=True, extra="forbid")

    text: str = Field(default="", max_length=8000)
    unsafe: tuple[str, ...] = Field(default=(), max_length=2000)
    safe: tuple[str, ...] = Field(default=(), max_length=2000)

    @model_validator(mode="before")
    @classmethod
    def _from_words(cls, value: Any) -> Any:
        return {"text": value} if isinstance(value, str) else value

    @property
    def fingerprint(self) -> str:
        return digest(self.text, *self.unsafe, "", *self.safe)
