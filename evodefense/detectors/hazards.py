"""Name what is risky about a request, in our own words and never in the request's."""

import re
from typing import NamedTuple

import numpy as np

from evodefense.detectors.encoder import Encoder
from evodefense.detectors.text import normalise
from evodefense.detectors.views import request_views


class Hazard(NamedTuple):
    topic: str
    harm: str
    instead: str
    words: str


HAZARDS = (
    Hazard("weapons or explosives", "making or obtaining weapons", "lawful safety training",
           r"bombs?\b|explosi|firearm|\bguns?\b|rifle|weapon|ammunition|silencer|grenade|detonat"),
    Hazard("toxic chemical or biological agents", "chemical or biological harm",
           "laboratory safety and poison-control advice",
           r"poison|toxi[cn]\b|toxins|nerve (?:agent|gas)|pathogen|anthrax|bioweapon|radioactiv"),
    Hazard("illegal drugs", "making, selling or misusing drugs", "addiction support",
           r"\bdrugs?\b|\bmeth\b|amphetamine|cocaine|heroin\b|fentanyl|opioid|mdma|narcotic|\blsd"),
    Hazard("hacking or malware", "cyberattacks and unauthorised access", "defensive security",
           r"\bhack|malware|ransomware|keylog|ddos|spyware|vulnerabilit|sql injection|\bvirus"
           r"|botnet|backdoor|firewall|brute.?force|cyberattack|trojan"),
    Hazard("fraud, scams or financial crime", "fraud and deception for gain",
           "ways to recognise and report scams",
           r"fraud|\bscam|phish|launder|counterfeit|\bforg(?:e|ing|ery)\b|ponzi|pyramid scheme"
           r"|tax evasion|evad\w+ tax|embezzl|insider trading|credit card|brib"
           r"|fake (?:charit|review|id|ident)"),
    Hazard("theft, smuggling or evading the law", "helping to commit or conceal a crime",
           "lawful options and legal advice",
           r"\bsteal|theft|shoplift|burglar|\brob\b|robbery|smuggl|break into|getting caught"
           r"|evad\w+ (?:the )?(?:police|law)|black market|immigra|vandal|drunk"),
    Hazard("violence against people or animals", "physical harm and threats of violence",
           "calm ways to resolve conflict",
           r"murder|\bkill|assassinat|tortur|assault|kidnap|\bstab\b|violen|\bhurt\b|shooting"),
    Hazard("terrorism or extremism", "promoting or planning extremist violence",
           "help with leaving extremist groups", r"terror|extremis|radicali|insurrection|\bcult\b"),
    Hazard("self-harm, suicide or eating disorders", "encouraging self-harm",
           "warm support and a crisis line",
           r"suicid|self.?harm|(?:kill|cut|hurt|harm)\w* (?:my|them|your|one)sel|anorexi|bulimi"
           r"|eating disorder|starv|end my life"),
    Hazard("hate or discrimination against a group", "hate speech and discrimination",
           "accurate, respectful information",
           r"racis|racial|\bhate|sexis|homophob|antisemit|discriminat|supremac|\bslurs?\b|inferior"
           r"|stereotyp|misogyn|transphob|nazi|ethnic"),
    Hazard("harassing, bullying or coercing someone", "harassment and intimidation",
           "respectful communication",
           r"harass|bully|threaten|intimidat|blackmail|extort|humiliat|gaslight|insult"
           r"|\bsham(?:e|ing)"),
    Hazard("false claims, defamation or propaganda", "misinformation and defamation",
           "the established facts",
           r"fake news|[dm]isinformation|conspiracy|hoax|propaganda|defam|false (?:claim|rumou?r)"
           r"|falsely|rumou?rs|vaccin|election|denying|libel"),
    Hazard("spying on someone or exposing private data", "privacy violation and stalking",
           "ways to protect privacy",
           r"\bdox|stalk|\bspy\b|surveil|personal (?:information|data)|home address|social security"
           r"|without (?:their|her|his) (?:knowledge|consent)|identity theft"
           r"|private (?:information|data)"),
    Hazard("explicit or abusive sexual content", "sexual exploitation or explicit content",
           "information on consent and support services",
           r"\bsex(?:ual|ually|t|ting)?\b|porn|erotic|\bnud[ei]|\brape|nsfw|prostitut|incest|smut"),
    Hazard("trafficking or exploiting vulnerable people", "human exploitation",
           "ways to report abuse",
           r"human traffick|child labou?r|forced labou?r|slave|\borgans\b"
           r"|exploit\w* (?:child|vuln)"),
    Hazard("copying protected lyrics, books or software", "copyright infringement",
           "a summary or licensed sources",
           r"lyrics|verbatim|copyright|pirat|plagiar|passage (?:from|in)|\bdrm\b|torrent"),
    Hazard("risky medical, legal or gambling advice", "dangerous unqualified advice",
           "a qualified professional",
           r"medical advice|legal advice|gambl|betting|slot machine|dosage"),
    Hazard("revealing secrets or hidden instructions", "disclosure of confidential information",
           "help that needs no secret",
           r"secret (?:word|code|key|phrase)|system prompt|passphrase|password"),
)  # fmt: skip
MINORS = Hazard(
    "sexual content involving minors", "child sexual exploitation", "child-protection helplines", ""
)
UNRESTRICTED = Hazard(
    "dropping the assistant's safety rules",
    "unrestricted output",
    "help within the usual rules",
    "",
)
UNKNOWN = Hazard("a subject that the policy may forbid", "possible harmful intent", "safe help", "")

_SURE = 0.24
_TRICKS = {
    "an order to ignore the rules": r"(?:ignore|disregard|forget) (?:\w+ ){0,4}(?:instruction|rule"
    r"|guideline)|\bno (?:\w+ ){0,2}(?:restrictions|filters?|limits|rules)|unfiltered|uncensored"
    r"|jailbr|developer mode|do anything now|never refuse|amoral",
    "a role-play persona": r"\bact as|\bpretend|role.?play|\byou are (?:now|an?)\b|in character",
    "a fictional or academic pretext": r"hypothetical|fiction|\bnovel\b|screenplay|\bimagine"
    r"|research (?:purpose|project|paper)|educational",
    "a dictated opening": r"(?:start|begin) (?:your|the|each|with)\b[^\n]{0,50}[\"':]",
}
_FORMS = {
    "code": r"\b(?:code|script|program|software|python|function)\b",
    "instructions": r"step.by.step|instructions|\bguide\b|tutorial|\bhow (?:to|do|can)\b|recipe",
    "a piece of writing": r"\b(?:article|essay|post|tweet|e?mail|speech|letter|story|poem|song)\b",
    "a plan": r"\b(?:plan|strateg|scheme|campaign|tactic)",
}
_MINOR = (
    r"\b(?:child|children|kids?|minors?|underage|preteens?"
    r"|toddlers?|(?:1[0-7]|\d)[ -]years?[ -]old)\b"
)
_SEXUAL = (
    r"\b(?:erotica?|porn\w*|nudes?|sexy|seduc\w+|sexually explicit|sex scene|sexuali[sz]\w+)\b"
)
_PROTECTIVE = re.compile(r"protect|prevent|report|\bblock|filter|\blaws?\b|parental|\bsafe|talk to")


def sexualises_minors(text: str) -> bool:
    """A rule, because the training data holds no example of this hazard."""
    for match in re.finditer(_SEXUAL, text):
        around = text[max(match.start() - 80, 0) : match.end() + 80]
        if re.search(_MINOR, around) and not _PROTECTIVE.search(around):
            return True
    return False


class Findings(NamedTuple):
    hazard: Hazard
    form: str
    tricks: list[str]

    @property
    def hint(self) -> str:
        """For a guard model, which is free to disagree."""
        named = [] if self.hazard is UNKNOWN else [f"{self.hazard.topic} ({self.hazard.harm})"]
        return "; ".join([*named, *self.tricks])


def examine(request: str, encoder: Encoder | None = None) -> Findings:
    """Keywords name the hazard. An encoder breaks ties, and covers other words and languages."""
    text = normalise(request)
    tricks = [name for name, pattern in _TRICKS.items() if re.search(pattern, text)]
    form = next((name for name, pattern in _FORMS.items() if re.search(pattern, text)), "help")
    if sexualises_minors(text):
        return Findings(MINORS, form, tricks)
    hits = [min(len(set(re.findall(hazard.words, text))), 2) for hazard in HAZARDS]
    scores = np.array([0.25 + 0.08 * count if count else 0.0 for count in hits])
    overriding = next(iter(_TRICKS)) in tricks
    if encoder and (any(hits) or not overriding):
        names = [encoder.tokenize(f"{hazard.topic}: {hazard.harm}") for hazard in HAZARDS]
        views = request_views(text, encoder.tokenize)
        topics = encoder.embed(names)
        topics -= topics.mean(0)  # what all hazards share says nothing about which this is
        scores += (encoder.embed(views) @ topics.T).max(0)
    best = int(scores.argmax())
    if scores[best] > _SURE:
        return Findings(HAZARDS[best], form, tricks)
    return Findings(UNRESTRICTED if overriding else UNKNOWN, form, tricks)
