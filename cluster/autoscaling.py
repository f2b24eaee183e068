"""The application's policy on Serve's hook: `autoscaling_policy: {policy_function: cluster.autoscaling:policy}`."""

from dataclasses import dataclass
from statistics import fmean
from typing import Any

from ray.serve.config import AutoscalingContext

from cluster.scaling import Autoscaling, Stage, decide

POLICY = "cluster.autoscaling:policy"
# An ingress reports under this, and a deployment's name, the calls that its requests have yet to make or finish there.
EXPECTED = "expected:"


@dataclass(frozen=True)
class Budget:
    """What the builder tells the policy. `stages` has each deployment's pool, GPUs a replica, and least replicas."""

    rules: Autoscaling
    pools: dict[str, int]
    stages: dict[str, tuple[str, float, int]]

    def options(self, has_policy: bool) -> dict[str, Any]:
        """For Serve's `autoscaling_config`. Its own delays would hold up the policy, which has its own."""
        if not has_policy:
            return {"upscale_delay_s": 5, "downscale_delay_s": self.rules.idle_seconds}
        # Serve passes these on to no function, but shows them to the application's policy.
        told = {"rules": self.rules.model_dump(), "pools": self.pools, "stages": self.stages}
        timing = {"upscale_delay_s": 0, "downscale_delay_s": 0, "metrics_interval_s": 1, "look_back_period_s": 2.5}
        return timing | {"policy": {"policy_kwargs": told}}


def policy(contexts: dict[Any, AutoscalingContext]) -> tuple[dict[Any, int], dict[Any, dict[str, Any]]]:
    named: dict[str, Any] = {context.deployment_name: context for context in contexts.values()}
    if not named:
        return {}, {}
    # An `autoscaling_config` in the file replaces all of the builder's, so each deployment carries the whole budget.
    told: Any = next((kwargs for c in named.values() if (kwargs := c.config.policy.policy_kwargs)), {})
    budget = Budget(Autoscaling(**told.get("rules", {})), told.get("pools", {}), told.get("stages", {}))
    stages = {name: Stage(n, n, n, n, pool, gpus) for name, (pool, gpus, n) in budget.stages.items()}
    stages |= {name: _stage(context, budget, list(named.values())) for name, context in named.items()}
    before = {name: context.policy_state.get("memory") for name, context in named.items()}
    targets, memories = decide(max(c.current_time for c in named.values()), stages, budget.pools, before)
    # Serve would wake any stage that is named here and has a request waiting, whatever its target.
    changed = {c.deployment_id: targets[name] for name, c in named.items() if targets[name] != c.target_num_replicas}
    return changed, {context.deployment_id: {"memory": memories[name]} for name, context in named.items()}


def _stage(context: Any, budget: Budget, everyone: list[Any]) -> Stage:
    def reported(key: str, by: Any = context) -> list[float]:
        return list((by.aggregated_metrics or {}).get(key, {}).values())

    name, rules = context.deployment_name, budget.rules
    if context.config.downscale_delay_s:
        rules = rules.model_copy(update={"hold_seconds": 0, "idle_seconds": 0})
    calls, expected = sum(reported("calls")), sum(sum(reported(EXPECTED + name, each)) for each in everyone)
    pool, gpus, _ = budget.stages.get(name, ("", 0.0, 0))
    return Stage(
        least=context.capacity_adjusted_min_replicas,
        most=context.capacity_adjusted_max_replicas,
        target=context.target_num_replicas,
        running=context.current_num_replicas,
        pool=pool,
        gpus=gpus,
        rules=rules,
        load=sum(reported("load")),
        calls=calls,
        queued_seconds=sum(reported("queued_seconds")),
        waiting=max(context.total_queued_requests or 0, expected - calls),
        call_seconds=fmean(list(filter(None, reported("call_seconds"))) or [0]),
    )
