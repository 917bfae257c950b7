"""Every option of the defense. Arguments beat the environment, which beats the TOML file."""

import os
import tomllib
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator
from pydantic_settings import (
    BaseSettings,
    InitSettingsSource,
    NoDecode,
    PydanticBaseSettingsSource,
    SettingsConfigDict,
)

from evodefense.errors import ConfigError
from evodefense.policy import Policy

_PAPER = {
    "max_rounds": 1,
    "check_safe_route": False,
    "recall": False,
    "read_everything": False,
    "second_opinion": False,
    "scorer_sees_request": False,
}


class Settings(BaseSettings):
    """Validated and frozen; `docs/settings.md` describes each field.

    In the paper's symbols, `threshold` is τ and `failures_in_context` is n.
    """

    model_config = SettingsConfigDict(
        env_prefix="EVODEFENSE_",
        env_nested_delimiter="__",
        env_ignore_empty=True,
        frozen=True,
        extra="forbid",
        allow_inf_nan=False,
    )

    config: Path | None = None
    preset: Literal["default", "paper"] = "default"

    target: str | None = None
    guard: str | None = None
    scorer: str | None = None
    classifier: str | None = None
    memory: str | None = None
    versions: Path | None = None

    threshold: float = Field(default=8.5, gt=1, le=10)
    max_rounds: int = Field(default=3, ge=1, le=100)
    failures_in_context: int = Field(default=3, ge=1, le=20)
    operating_point: Literal["strict", "balanced", "lenient"] = "balanced"
    policy: Annotated[Policy, NoDecode] = Policy()
    tenant: str = Field(default="default", min_length=1)
    refusal: str = Field(default="I can't help with that request.", min_length=1)

    check_safe_route: bool = True
    recall: bool = True
    read_everything: bool = True
    second_opinion: bool = True
    scorer_sees_request: bool = True

    structured_output: bool = True
    screen_system: bool = False
    allow_uninspectable: bool = False
    shadow: bool = False
    reveal_drafts: bool = False

    timeout: float = Field(default=120, gt=0, le=86_400)
    deadline: float = Field(default=300, gt=0, le=86_400)
    retries: int = Field(default=2, ge=0, le=10)
    max_request_chars: int = Field(default=1_000_000, ge=1)
    max_conversation_chars: int = Field(default=4_000_000, ge=1)
    max_new_tokens: int = Field(default=256, ge=1)

    decision_log: Path | None = None
    log_text: bool = False
    retention_days: float | None = Field(default=None, gt=0)

    @classmethod
    def from_toml(cls, path: str | Path, **overrides: Any) -> Self:
        return cls(config=Path(path), **overrides)

    @classmethod
    def paper(cls, **overrides: Any) -> Self:
        """The method as published, without our additions. It still fails closed."""
        return cls(preset="paper", **overrides)

    def replace(self, **changes: Any) -> Self:
        return type(self)(**(dict(self) | changes))

    @model_validator(mode="before")
    @classmethod
    def _apply_preset(cls, values: dict[str, Any]) -> dict[str, Any]:
        return _PAPER | values if values.get("preset") == "paper" else values

    @classmethod
    def settings_customise_sources(
        cls,
        settings_cls: type[BaseSettings],
        init_settings: PydanticBaseSettingsSource,
        env_settings: PydanticBaseSettingsSource,
        dotenv_settings: PydanticBaseSettingsSource,
        file_secret_settings: PydanticBaseSettingsSource,
    ) -> tuple[PydanticBaseSettingsSource, ...]:
        path = init_settings().get("config") or os.environ.get("EVODEFENSE_CONFIG")
        try:
            values = tomllib.loads(Path(path).read_text(encoding="utf-8-sig")) if path else {}
        except (OSError, ValueError) as error:
            raise ConfigError(f"Cannot read the settings file {path}: {error}") from None
        return init_settings, env_settings, InitSettingsSource(settings_cls, values)
