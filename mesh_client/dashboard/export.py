"""Saves the page with one job's data in it, as a file that needs no server."""

import json
from typing import Any

from mesh_client.dashboard import ranks
from mesh_client.dashboard.output import latest_lines
from mesh_client.dashboard.overview import overview
from mesh_client.dashboard.page import build_page
from mesh_client.dashboard.recording import Recording
from mesh_client.dashboard.timeline import SPANS, timeline
from mesh_server.history.reader import History

_MOST_LINES = 20_000
_POINTS_OF_ALL_RANKS = 200_000


def exported_page(history: History) -> str:
    """Return the page as a document that holds the answer to each of its questions."""
    recording = Recording(history)
    job = overview(recording)
    sizes = {mesh["id"]: len(mesh["ranks"]["state"]) for mesh in job["meshes"]}
    points = min(ranks.MOST_POINTS, _POINTS_OF_ALL_RANKS // (sum(sizes.values()) + 1) + 2)
    details = {
        mesh: [ranks.details(recording, mesh, rank, points) for rank in range(size)]
        for mesh, size in sizes.items()
    }
    stacks = [stack for mesh in details.values() for rank in mesh for stack in rank["stacks"]]
    data = {
        "overview": job,
        "timelines": {span: timeline(recording, span) for span in SPANS},
        "frames": _share_frames(stacks),
        "ranks": details,
        "output": latest_lines(history, _MOST_LINES),
    }
    return build_page(data).html


def _share_frames(stacks: list[dict[str, Any]]) -> list[Any]:
    """Replace each stack's frames by their index in the returned list, as most ranks' are equal."""
    indexes: dict[str, int] = {}
    for stack in stacks:
        stack["frames"] = indexes.setdefault(json.dumps(stack["frames"]), len(indexes))
    return list(map(json.loads, indexes))
