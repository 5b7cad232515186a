"""Reads a pod's status: whether it is ready or has failed, and why."""

from collections.abc import Iterable

from mesh_client.job.kubernetes_api import Json

# The kubelet keeps such a pod waiting for ever. A failed pull is not here, as a retry may cure it.
_PERMANENT_WAITS = ("InvalidImageName", "ErrImageNeverPull", "CrashLoopBackOff")
_REMOVALS = ("Preempted", "Preempting", "Evicted", "TaintManagerEviction", "NodeNotReady")


def has_ended(pod: Json) -> bool:
    """Whether the pod's host agent will never run again."""
    # While a sidecar still runs, the phase stays Running even if the host agent has exited.
    exited = pod["spec"]["restartPolicy"] == "Never" and any(
        "terminated" in each.get("state", {}) and each["name"] == "host"
        for each in pod["status"].get("containerStatuses", ())
    )
    return (
        exited or "deletionTimestamp" in pod["metadata"] or _phase(pod) in ("Succeeded", "Failed")
    )


def is_ready(pod: Json) -> bool:
    """Whether the pod's host agent is listening at the pod's IP address."""
    status = pod["status"]
    return "podIP" in status and any(
        (each["type"], each["status"]) == ("Ready", "True") for each in status.get("conditions", ())
    )


def failure(pod: Json) -> str | None:
    """Return why the pod will never be ready, or None if it may yet be."""
    if "deletionTimestamp" in pod["metadata"]:
        return "; ".join(["it is being deleted", *_disruptions(pod)])
    waiting = [each for each in _states(pod, "waiting") if each.get("reason") in _PERMANENT_WAITS]
    if not (has_ended(pod) or waiting):
        return None
    exits = [*_states(pod, "terminated"), *_states(pod, "terminated", "lastState")]
    reasons = [describe(pod["status"]), *_disruptions(pod), *map(describe, waiting)]
    return "; ".join(filter(None, [*reasons, *map(_describe_exit, exits)])) or _phase(pod)


def ending(pod: Json) -> str | None:
    """Return why a pod that was ready has lost its host agent, or is about to. Or else None."""
    restarts = map(_describe_exit, _states(pod, "terminated", "lastState"))
    return failure(pod) or "; ".join([*_disruptions(pod), *restarts]) or None


def removals(events: Iterable[Json]) -> list[str]:
    """Describe those of a pod's events that say why it was taken from its node."""
    return list(dict.fromkeys(describe(each) for each in events if each.get("reason") in _REMOVALS))


def pending_reason(pod: Json) -> str:
    """Return why the pod is not ready yet."""
    reasons = [*_conditions(pod, "PodScheduled", "False"), *map(describe, _states(pod, "waiting"))]
    reasons = reasons or _conditions(pod, "Ready", "False")
    return "; ".join(filter(None, reasons)) or _phase(pod)


def describe(report: Json) -> str:
    """Return the reason and the message of a status, a condition, a state or an event."""
    return ": ".join(report[key].strip() for key in ("reason", "message") if report.get(key))


def _describe_exit(state: Json) -> str:
    return f"exit code {state['exitCode']}, {describe(state)}".rstrip(", ")


def _disruptions(pod: Json) -> list[str]:
    return _conditions(pod, "DisruptionTarget", "True")


def _phase(pod: Json) -> str:
    return str(pod["status"].get("phase", "Pending"))


def _conditions(pod: Json, kind: str, status: str) -> list[str]:
    conditions = pod["status"].get("conditions", ())
    return [
        describe(each) for each in conditions if (each["type"], each["status"]) == (kind, status)
    ]


def _states(pod: Json, kind: str, when: str = "state") -> list[Json]:
    status = pod["status"]
    containers = [*status.get("initContainerStatuses", ()), *status.get("containerStatuses", ())]
    return [each[when][kind] for each in containers if kind in each.get(when, {})]
