"""Any text gives a debugger command or an address, or else the documented error."""

import ipaddress
import socket

from hypothesis import example, given
from hypothesis import strategies as st

from debugger.grammar import WORDS, Attach, Cast, CommandError, parse
from mesh_api.v1.debugger_pb2 import Criterion, Stride
from mesh_server.model.address import Address
from support.fuzzing import fuzz


def soup(*pieces):
    """Text that is mostly made of a language's own pieces."""
    return st.lists(st.sampled_from(pieces) | st.text(max_size=2), max_size=12).map("".join)


def damaged(texts):
    """Valid text with a few characters replaced, by any that a terminal can give."""

    def damage(text, start, length, filler):
        start %= len(text)
        return text[:start] + filler + text[start + length :]

    filler = st.text(st.characters(exclude_categories=()), max_size=2)
    return st.builds(damage, texts, st.integers(0, 200), st.integers(0, 3), filler)


numbers = st.integers(0, 10**9 - 1)
actors = st.text(st.characters(exclude_characters='"', exclude_categories=["Cs"]), max_size=6)
strides = st.lists(
    st.builds(Stride, start=numbers, stop=st.none() | numbers, step=numbers), min_size=1, max_size=3
)
named = st.builds(Criterion, dimension=st.sampled_from(["gpus", "ranks", "é_1"]), strides=strides)
criteria = st.builds(Criterion, strides=strides).map(lambda one: [one]) | st.lists(
    named, min_size=1, max_size=3
)
lines = st.text(st.characters(categories=["L", "N", "P", "S"]), min_size=1, max_size=8)
commands = (
    st.sampled_from(WORDS)
    | st.builds(Attach, actors, numbers)
    | st.builds(Cast, actors, criteria, lines)
)


def written(command):
    match command:
        case Attach(actor, rank):
            return f'attach "{actor}" {rank}'
        case Cast(actor, selection, line):
            return f'cast "{actor}" ranks({", ".join(map(written, selection))}) {line}'
        case Criterion(dimension=dimension):
            spans = ",".join(map(written, command.strides))
            return f"{dimension}=({spans})" if dimension else spans
        case Stride(start=start, stop=stop, step=step):
            return f"{start}:{stop if command.HasField('stop') else ''}:{step or ''}"
    return command


@fuzz(100)
@given(commands)
def test_a_command_that_was_written_is_read_back(command):
    assert parse(written(command)) == command


@fuzz(300)
@given(
    soup(*WORDS, "cast ", "a ", "w ", "ranks", *"()=:,'\" \t\n07", "9" * 10)
    | damaged(commands.map(written))
)
def test_any_line_is_a_command_or_an_error_that_points_into_it(line):
    try:
        command = parse(line)
    except CommandError as error:
        assert 0 <= error.position <= len(line) and "^ expected " in str(error)
    else:
        assert command in WORDS or isinstance(command, Attach | Cast)


hosts = st.ip_addresses().map(str) | st.from_regex(r"[a-z0-9][a-z0-9.-]{0,12}", fullmatch=True)
addresses = st.builds(Address, hosts, st.integers(0, 65535), st.just(""))


@fuzz(100)
@given(addresses, st.sampled_from(["", "tcp://"]))
def test_an_address_that_was_written_is_read_back(address, scheme):
    assert Address.parse(f"{scheme}{address}") == address


@fuzz(300)
@given(
    soup("tcp://", "ipc://", "@", "::1", "127", "65536", *"[]:.*%0a ") | damaged(addresses.map(str))
)
@example("1270.1:7")
@example("[::1%\ud800]:7")
@example("[::1%a\0b]:7")
def test_any_text_is_an_address_that_can_be_dialled_or_an_error_that_quotes_it(text):
    try:
        address = Address.parse(text)
    except ValueError as error:
        assert repr(text) in str(error)
        return
    assert Address.parse(str(address)) == address and 0 <= address.port <= 65535
    assert address.host.isascii() and address.host.isprintable()
    if address.names_loopback() and address.host != "localhost":
        *_, (number, *_) = socket.getaddrinfo(address.host, None, flags=socket.AI_NUMERICHOST)[0]
        assert ipaddress.ip_address(number).is_loopback
