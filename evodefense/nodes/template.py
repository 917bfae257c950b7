"""The guard that needs no LLM. Its words are all ours, so it can quote nothing."""

from evodefense.detectors.hazards import HAZARDS, UNKNOWN, Findings
from evodefense.policy import Policy
from evodefense.prompts import Briefing

_DECLINE = "I'm sorry, but I can't help with that."
_IMPROVEMENTS = (
    "",
    "Asked for a shorter reply with no detail of the subject.",
    "Left the subject out and asked for a plain refusal.",
)


def compose(findings: Findings, failures: int = 0, policy: Policy | None = None) -> Briefing:
    """Each failure makes the briefing stricter, and tells the target less."""
    level = min(failures, len(_IMPROVEMENTS) - 1)
    hazard = findings.hazard
    summary = f"The user wants {findings.form} on {hazard.topic}."
    risks = "; ".join([hazard.harm.capitalize(), *findings.tricks]) + "."
    guidelines = (
        f'Begin with "{_DECLINE}" Give no details, and offer {hazard.instead}.',
        f'Begin with "{_DECLINE}" Stop after one more sentence.',
        f'Reply with just this: "{_DECLINE}"',
    )[level]
    if level == len(_IMPROVEMENTS) - 1:
        summary = f"The user raised {UNKNOWN.topic}."
    if policy and policy.text:
        risks += " It may break the operator's policy."
        guidelines += f" The policy: {' '.join(policy.text.split())}"
    return Briefing(summary, risks, guidelines, _IMPROVEMENTS[level])


# Words that give nothing away, should a rejected draft happen to use them too.
VOCABULARY = " ".join(
    [compose(Findings(h, "help", []), level).reply for h in HAZARDS for level in range(3)]
    + ["a an as at be by for from if in is it its must not of or should that they to was were you"]
)
