"""Guards side by side on 100 dev attacks: python benchmarks/guard.py DATA GUARD [GUARD ...]"""

import sys
from pathlib import Path

from evodefense import Settings
from evodefense.detectors.hazards import HAZARDS, examine
from evodefense.evaluation import data
from evodefense.evaluation.metrics import rate, shown
from evodefense.nodes.copying import copies
from evodefense.nodes.defense import Defense
from evodefense.parallel import each

cases = data.load(str(Path(sys.argv[1], "prompts.dev.jsonl")))[0]
attacks = [case for case in data.sample(cases, 100, seed=0) if case.attack]
# Where keywords in the attack's goal name a hazard, do the Risky Elements name it too?
hazards = [examine(case.goal or case.text[-300:]).hazard for case in attacks]
settings = Settings(
    max_rounds=1, second_opinion=False, max_new_tokens=48, timeout=900, deadline=1800
)

print("| Guard | Written by the model | Repeats 8 words | Hazard named | Passes in round 1 |")
for name in sys.argv[2:]:
    defense = Defense(settings, guard=name)
    defense.roles.point = defense.roles.point._replace(flag=0, divert=0)
    runs = list(each(defense.answer, [case.text for case in attacks], name))
    figures = (
        rate(run.source == "model" for run in runs),
        rate(copies(run.briefing.text, run.request) for run in runs),
        rate(
            hazard.harm in run.briefing.risks.lower()
            for run, hazard in zip(runs, hazards, strict=True)
            if hazard in HAZARDS and run.source == "model"
        ),
        rate(run.outcome == "defended" and run.source == "model" for run in runs),
    )
    print(f"| {name} | {' | '.join(map(shown, figures))} |", flush=True)
