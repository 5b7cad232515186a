"""`mesh call`: calls an endpoint with JSON arguments, and prints each rank's reply."""

import argparse
import json
import sys
from typing import Any

from google.protobuf.struct_pb2 import Value

from mesh_api.v1.endpoints_pb2 import CallRequest, Reply
from mesh_api.v1.endpoints_pb2_grpc import EndpointsStub
from mesh_client.cli import connect, display
from mesh_server.model.failures import name_ranks

_LARGEST_EXACT = 2**53  # Numbers travel as doubles.


def add_commands(add_command: connect.AddCommand) -> None:
    parser = add_command("call", _call, help="run an endpoint, and show each rank's answer")
    parser.add_argument("actor", help="the name or id of an actor mesh")
    parser.add_argument("endpoint")
    parser.add_argument(
        "arguments",
        nargs="?",
        default="[]",
        metavar="JSON",
        help="an object of keyword arguments, an array of positional ones, or a single value",
    )
    parser.add_argument(
        "--at",
        type=_coordinate,
        action="append",
        default=[],
        metavar="DIM=N",
        help="call only the ranks at this coordinate; may be repeated",
    )
    parser.add_argument("--timeout", type=connect.seconds, metavar="SECONDS")
    connect.add_job_options(parser, json=True)


def _coordinate(text: str) -> tuple[str, int]:
    label, _, number = text.partition("=")
    if not (label and number.isdecimal() and int(number) < 2**32):
        raise argparse.ArgumentTypeError(f"{text!r} is not a coordinate such as gpus=3")
    return label, int(number)


def _call(options: argparse.Namespace) -> int:
    request = CallRequest(
        actor=options.actor, endpoint=options.endpoint, coordinates=dict(options.at)
    )
    if isinstance(arguments := _parse(options.arguments), dict):
        request.kwargs.update(arguments)
    else:
        request.args.extend(arguments if isinstance(arguments, list) else [arguments])
    with connect.open_channel(options) as channel:
        replies = EndpointsStub(channel).Call(request, timeout=options.timeout).replies
    if options.json:
        display.print_json(list(map(_plain_reply, replies)))
    else:
        _print_folded(list(replies))
    return any(reply.HasField("error") for reply in replies)


def _parse(text: str) -> Any:
    try:
        return json.loads(text, parse_int=_exact, parse_float=_exact, parse_constant=_exact)
    except json.JSONDecodeError as error:
        raise ValueError(
            f"the arguments are not JSON ({error}); a string needs its quotes, as in '\"text\"'"
        ) from None


def _exact(text: str) -> float:
    """Parse a JSON number, or raise `ValueError` if a double cannot hold it."""
    is_whole = text.lstrip("-").isdecimal()
    if abs(int(text)) > _LARGEST_EXACT if is_whole else not abs(float(text)) < float("inf"):
        raise ValueError(f"the number {text} does not fit a double; pass it as a string")
    return float(text)


def _plain_reply(reply: Reply) -> dict[str, Any]:
    if reply.HasField("error"):
        return {"rank": reply.rank, "error": reply.error}
    return {"rank": reply.rank, "value": _plain(reply.value)}


def _plain(value: Value) -> Any:
    match value.WhichOneof("kind"):
        case "struct_value":
            return {key: _plain(item) for key, item in sorted(value.struct_value.fields.items())}
        case "list_value":
            return list(map(_plain, value.list_value.values))
        case "number_value":
            number = value.number_value
            return int(number) if number.is_integer() and abs(number) <= _LARGEST_EXACT else number
        case "string_value" | "bool_value" as kind:
            return getattr(value, kind)
    return None


def _print_folded(replies: list[Reply]) -> None:
    """Print each distinct reply once, with the ranks that gave it. Errors go to stderr."""
    alike: dict[tuple[bool, str], list[int]] = {}
    for reply in replies:
        failed = reply.HasField("error")
        text = reply.error if failed else json.dumps(_plain(reply.value), ensure_ascii=False)
        alike.setdefault((failed, text.rstrip()), []).append(reply.rank)
    for (failed, text), ranks in alike.items():
        print(f"{name_ranks(ranks)}: {text}", file=sys.stderr if failed else sys.stdout)
