"""Reads the history of the training job, and finds torn state and lost steps.

| kind | written when | facts |
| --- | --- | --- |
| born | a trainer's proc begins | process, rank, life, agent |
| restored | its constructor has read the store | life, version, stamps |
| stepped | every rank has finished a step | life, steps |
| interrupted | a step or a respawn has raised | text |
| safe | the store has said that this version has all its copies | version |
| pulled | the controller has read the whole state | version, stamps |
| lost | the store has said that it lost every copy | text |
| failure | the owner is told of a failure | report |
| fault | a fault is over | name |
| stuck | the runner gave up a wait | what |
| left | the job was ended, and had time to go | status, things |

Each element of the state holds a stamp, `step * LIVES + life`. `stamps` are those that were found.
"""

HOSTS, RANKS, SPARES = 2, 4, 2
LEASE = 10.0
LIVES = 1 << 12


def check(events):
    """Yield a line for each violation."""
    safe, restored = 0, {}
    for event in events:
        if event.kind in ("restored", "pulled"):
            steps = [stamp // LIVES for stamp in event.stamps]
            if steps != [event.version]:
                found = [divmod(stamp, LIVES) for stamp in event.stamps]
                yield f"torn: version {event.version} was {event.kind} with (step, life) {found}"
        match event.kind:
            case "born":  # A version that becomes safe later may be from a life that is over.
                restored.setdefault(event.life, {"floor": safe})
            case "safe":
                safe = max(safe, event.version)
            case "restored":
                life = restored[event.life]
                if life.setdefault("stamps", event.stamps) != event.stamps:
                    yield f"torn: the ranks of life {event.life} restored different states"
                if event.version < life["floor"]:
                    yield f"lost: version {life['floor']} was safe, but {event.version} came back"
            case "stepped" if len(set(event.steps)) > 1:
                yield f"torn: the ranks finished the steps {event.steps} together"
            case "lost":
                yield f"lost: {event.text}"
            case "failure" if "no spare is left" not in event.report:
                yield f"recovery: the owner was told that {event.report}"
            case "stuck":
                yield f"recovery: {event.what}"
            case "left" if event.status or event.things:
                yield f"cleanup: the script gave status {event.status}, and left {event.things}"
