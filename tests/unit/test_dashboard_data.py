"""The dashboard's arithmetic on samples, and how it makes lines of output."""

from types import SimpleNamespace

import pytest

from mesh_api.v1.history_pb2 import ActorSample, RecordedJob, RecordedMesh, Sample
from mesh_api.v1.logs_pb2 import Writing
from mesh_client.dashboard.activity import Activity, Period
from mesh_client.dashboard.output import latest_lines
from mesh_client.dashboard.timeline import timeline

MESHES = {4: RecordedMesh(id=4, name="trainers", created=1000)}


def actor(rank, calls, seconds, generation=0):
    sample = ActorSample(mesh=4, rank=rank, proc={"generation": generation})
    sample.timings.add(endpoint="step", calls=calls, seconds=seconds, histogram={20: calls})
    return sample


def activity_of(samples):
    activity = Activity()
    for time, actors in samples.items():
        activity.add_sample(Sample(time=time, actors=actors), MESHES)
    return activity


def step_over(activity, span, updated):
    job = RecordedJob(started=1000, updated=updated)
    found = timeline(SimpleNamespace(job=job, meshes=MESHES, activity=activity), span)
    [step] = found["endpoints"]
    rates, latencies = (
        dict(zip(found["times"], step[key], strict=True)) for key in ("rates", "latencies")
    )
    return step, rates, latencies


def test_calls_are_counted_once_across_ranks_restarts_and_last_samples():
    activity = activity_of(
        {
            1010: [actor(0, 10, 1.0), actor(1, 10, 3.0)],
            1020: [actor(0, 10, 1.0)],
            1030: [actor(0, 40, 4.0), actor(1, 10, 5.0, generation=1)],
        }
    )
    for _ in range(2):  # Each refresh offers an ended actor's last sample again.
        activity.add_actor(actor(0, 50, 5.0), Period(1000, 1035))
    step, rates, latencies = step_over(activity, "all", 1040)
    assert (step["name"], step["calls"], step["seconds"], step["rate"]) == (
        "trainers.step",
        70,
        13,
        2,
    )
    assert [rates[time] for time in (1005.5, 1015.5, 1025.5, 1034.5)] == [2, 0, 4, 2]
    assert [latencies[time] for time in (1005.5, 1015.5, 1025.5)] == [0.2, None, 0.2]
    assert max(rates) < 1035, "what has not been sampled yet is not charted as no calls"


def test_a_span_leaves_out_earlier_calls_and_a_long_job_gets_few_points():
    activity = activity_of({90_000: [actor(0, 5, 5.0)], 100_000: [actor(0, 5, 5.0)]})
    activity.add_sample(Sample(time=100_010, actors=[actor(0, 25, 7.0)]), MESHES)
    assert step_over(activity, "minutes", 100_010)[0]["calls"] == 20
    step, rates, _ = step_over(activity, "all", 100_010)
    assert step["calls"] == 25 and 100 <= len(rates) <= 201


def test_step_time_forgets_a_slow_start():
    samples = {1001 + n: [actor(0, 1 + n, 60 + n / 4)] for n in range(12)}
    assert activity_of(samples).recent_mean(4, 0, "step") == pytest.approx(0.25)


class Written:
    """Stands for a history that holds these `(rank, text)`."""

    def __init__(self, *written):
        self.writings = [Writing(ranks=[rank], descriptor=1, text=text) for rank, text in written]

    def output(self, meshes, ranks, containing, newest):
        return list(enumerate(each for each in self.writings if containing in each.text))[-newest:]


def texts(found):
    return [line["text"] for line in found["lines"]]


def test_parts_of_a_line_are_joined_and_a_progress_bar_shows_its_last_state():
    history = Written((0, "a\r\n\nb"), (1, " 10%\r 50%"), (0, "c\nd"), (1, "\r100%\n"))
    assert texts(latest_lines(history, 10)) == ["a", "", "bc", "100%", "d"]


def test_only_the_end_of_an_endless_progress_bar_is_read():
    found = latest_lines(Written((0, "start\n"), *((0, f"\r{n}") for n in range(1000))), 10)
    assert found["more"] and texts(found) == ["999"]


def test_a_search_finds_the_latest_matching_lines_however_many_writings_that_takes():
    history = Written(*((0, f"loss {n}\nother\n") for n in range(300)))
    found = latest_lines(history, 200, "loss")
    assert found["more"] and texts(found) == [f"loss {n}" for n in range(100, 300)]
    assert not latest_lines(history, 300, "loss")["more"]
