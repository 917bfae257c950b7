"""The guard's training options."""

from dataclasses import dataclass, replace
from typing import Any

from evodefense.errors import ConfigError


@dataclass(frozen=True)
class GuardRecipe:
    """How the guard is trained.

    Attributes:
        objective: `orpo`, the paper's equation 2, or `dpo`.
        base_model: `None` is the model of the adapter that is continued, or the default guard's.
        beta: The paper's λ, which weighs the odds-ratio loss; for DPO, its β.
        replay: Older pairs trained again, for each new one.
    """

    objective: str = "orpo"
    base_model: str | None = None
    epochs: float = 2
    learning_rate: float = 2e-4
    batch_size: int = 4
    beta: float = 0.2
    rank: int = 8
    replay: float = 0.5
    seed: int = 0

    def __post_init__(self) -> None:
        if self.objective not in {"orpo", "dpo"}:
            raise ConfigError("The objective must be orpo or dpo.")
        if not (self.epochs > 0 and self.learning_rate > 0 and self.batch_size > 0):
            raise ConfigError("Epochs, learning rate and batch size must be above 0.")

    @classmethod
    def paper(cls, **changes: Any) -> "GuardRecipe":
        return replace(cls(epochs=10, learning_rate=1e-5, batch_size=8, beta=0.1), **changes)
