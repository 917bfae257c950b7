"""Prometheus metrics. No label holds a tenant or any text."""

import time

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector

from evodefense.nodes.run import Run


class Metrics:
    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self._decisions = Counter(
            "evodefense_decisions", "Finished runs.", ["route", "outcome"], registry=registry
        )
        self._seconds = Histogram(
            "evodefense_run_seconds", "Run time.", ["route"], registry=registry
        )
        self._costs = Counter(
            "evodefense_cost", "Calls, tokens and ms by role.", ["role", "unit"], registry=registry
        )

    def record(self, run: Run) -> None:
        self._decisions.labels(run.route, run.outcome).inc()
        self._seconds.labels(run.route).observe(time.monotonic() - run.started)
        for role, costs in run.costs.items():
            for unit, amount in costs.items():
                self._costs.labels(role, unit).inc(max(amount, 0))
