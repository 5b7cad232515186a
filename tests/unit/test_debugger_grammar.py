"""The console's grammar, the session table and the folding of answers. No procs."""

import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from debugger import display
from debugger.grammar import Attach, CommandError, parse
from debugger.sessions import Sessions
from mesh_api.v1.debugger_pb2 import CastResponse, DebugEvent, Pause, Prompt

SIZE = 12
numbers = st.integers(0, SIZE + 2)
slices = st.builds(slice, st.none() | numbers, st.none() | numbers, st.none() | st.integers(1, 5))
parts = st.lists(numbers | slices, min_size=1, max_size=3)
quickly = settings(deadline=None, max_examples=60)


def pause(table, rank, mesh=7):
    place = Pause(actor="w", mesh=mesh, rank=rank, dimensions=["hosts", "gpus"])
    place.coordinates.update(hosts=rank // 4, gpus=rank % 4)
    return table.on_event((mesh, rank), DebugEvent(session=1, prompt=Prompt(pause=place)))


def chosen_by(selection):
    table = Sessions()
    for rank in range(SIZE):
        pause(table, rank)
    command = parse(f"cast w ranks({selection}) p f(x), 'ranks(1)'")
    assert command.line == "p f(x), 'ranks(1)'"
    try:
        return [each.pause.rank for each in table.select(command.actor, command.criteria)]
    except LookupError as error:
        assert str(error) == "no such rank of 'w' is paused, only ranks 0-11"
        return []


def written(items):
    def one(part):
        if isinstance(part, int):
            return str(part)
        return f"{part.start}:{part.stop}:{part.step}".replace("None", "")

    return ", ".join(map(one, items))


def meant(items):
    return {n for part in items for n in ([part] if isinstance(part, int) else range(SIZE)[part])}


@quickly
@given(parts)
def test_ranks_mean_what_python_indices_do(items):
    assert chosen_by(written(items)) == [rank for rank in range(SIZE) if rank in meant(items)]


@quickly
@given(numbers | slices, parts)
def test_dimensions_must_all_fit(hosts, gpus):
    expected = [r for r in range(SIZE) if r // 4 in meant([hosts]) and r % 4 in meant(gpus)]
    assert chosen_by(f"hosts={written([hosts])}, gpus=({written(gpus)})") == expected


PIECES = ["cast ", "a ", "l", "w ", "ranks", "cast w ranks(", *"()=,: 01'\t", "9" * 12]


@settings(deadline=None, max_examples=300)
@given(st.lists(st.sampled_from(PIECES) | st.text(max_size=2)).map("".join))
def test_any_line_is_a_command_or_gets_a_pointer(line):
    try:
        parse(line)
    except CommandError as error:
        assert 0 <= error.position <= len(line)
        assert re.search(r"\n *\^ expected \S", str(error))


@pytest.mark.parametrize(
    ("line", "command"),
    [
        *[(word[:n], word) for word in ("list", "continue", "quit", "help") for n in (1, 9)],
        (" a list 3 ", Attach("list", 3)),
        ("attach 'my actors' 0", Attach("my actors", 0)),
    ],
)
def test_commands(line, command):
    assert parse(line) == command


@pytest.mark.parametrize(
    ("good", "bad", "expected"),
    [
        ("", "lsit", "attach, cast, list, continue, quit or help"),
        ("attach w", "", "a number"),
        ("attach w ", "-1", "a number"),
        ("list ", "all", "the end of the line"),
        ("cast w ", "p x", "ranks(...)"),
        ("cast w ranks(1 ", "p x", "':', ',' or ')'"),
        ("cast w ranks(::", "0) n", "a step of 1 or more, ',' or ')'"),
        ("cast w ranks(1)", "", "a pdb command"),
    ],
)
def test_a_mistake_is_pointed_at(good, bad, expected):
    with pytest.raises(CommandError) as caught:
        parse(good + bad)
    assert str(caught.value) == f"{good}{bad}\n{' ' * len(good)}^ expected {expected}"


def test_only_the_first_pause_of_a_mesh_is_news():
    table = Sessions()
    assert [bool(pause(table, rank)) for rank in (0, 1, 0)] == [True, False, False]
    table.resume()
    assert pause(table, 1)


def test_meshes_of_one_name_are_told_apart():
    table = Sessions()
    pause(table, 0, mesh=7)
    pause(table, 0, mesh=9)
    with pytest.raises(LookupError, match=r"choose from w\.7, w\.9"):
        table.find("w", 0)
    assert table.find("w.9", 0).proc == (9, 0)
    table.on_gone((9, 0))
    assert [each.actor for each in table.listing()] == ["w"]


def test_equal_answers_fold():
    outputs = {3: "1\n", 0: "1\n", 1: "1\n", 2: "a\nb\n", 4: ""}
    answers = [CastResponse(rank=rank, output=output) for rank, output in outputs.items()]
    assert display.folded(answers) == "ranks 0-1, 3: 1\nrank 2:\n  a\n  b\nrank 4: (no output)"
