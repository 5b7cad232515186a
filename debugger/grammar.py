"""Parses the console's commands."""

import functools
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import lark

from mesh_api.v1.debugger_pb2 import Criterion, Stride

_GRAMMAR = r"""
?start: WORD -> word
      | _ATTACH ACTOR NUMBER -> attach
      | _CAST ACTOR _RANKS "(" selection ")" COMMAND -> cast

selection: strides -> ranks
         | criterion ("," criterion)* -> criteria
criterion: DIMENSION "=" (alone | "(" strides ")")
alone: stride -> strides
strides: stride ("," stride)*
stride: NUMBER -> single
      | [NUMBER] ":" [NUMBER] [":" [STEP]] -> span

WORD: /(list|l|continue|c|quit|q|help|h|detach)(?!\S)/
_ATTACH: /(attach|a)(?!\S)/
_CAST: /cast(?!\S)/
_RANKS: "ranks"
ACTOR: /"[^"]*"|'[^']*'|[^\s"']\S*/
DIMENSION: /[^\W\d]\w*/
NUMBER: /[0-9]{1,9}(?![0-9])/
STEP: /[1-9][0-9]{0,8}(?![0-9])/
COMMAND: /\S.*/
%ignore /\s+/
"""

WORDS = ("list", "continue", "quit", "help", "detach")
"""The commands without arguments."""

_MEANINGS = {
    "_ATTACH": ["attach"],
    "_CAST": ["cast"],
    "WORD": list(WORDS[:-1]),
    "ACTOR": ["an actor's name"],
    "_RANKS": ["ranks(...)"],
    "LPAR": ["'('"],
    "NUMBER": ["a number"],
    "STEP": ["a step of 1 or more"],
    "DIMENSION": ["a dimension's name"],
    "EQUAL": ["'='"],
    "COLON": ["':'"],
    "COMMA": ["','"],
    "RPAR": ["')'"],
    "COMMAND": ["a pdb command"],
    "$END": ["the end of the line"],
}


@dataclass(frozen=True)
class Attach:
    """`attach ACTOR RANK`."""

    actor: str
    rank: int


@dataclass(frozen=True)
class Cast:
    """`cast ACTOR ranks(...) LINE`."""

    actor: str
    criteria: list[Criterion]
    line: str


Command = Attach | Cast | str
"""A string is one of `WORDS`."""


class CommandError(ValueError):
    """A line that is not a valid command. The message shows where, and what was expected there."""

    def __init__(self, line: str, position: int, expected: Iterable[str]) -> None:
        kinds = set(expected)
        *others, last = [text for kind in _MEANINGS if kind in kinds for text in _MEANINGS[kind]]
        choices = f"{', '.join(others)} or {last}" if others else last
        indent = " " * len(line[:position].expandtabs())
        super().__init__(f"{line.expandtabs()}\n{indent}^ expected {choices}")
        self.position = position


@lark.v_args(inline=True)
class _Builder(lark.Transformer[lark.Token, Command]):
    def word(self, word: str) -> str:
        return next(each for each in WORDS if each.startswith(word))

    def attach(self, actor: str, rank: str) -> Attach:
        return Attach(_unquoted(actor), int(rank))

    def cast(self, actor: str, criteria: list[Criterion], line: str) -> Cast:
        return Cast(_unquoted(actor), criteria, line.strip())

    def ranks(self, strides: list[Stride]) -> list[Criterion]:
        return [Criterion(strides=strides)]

    def criterion(self, dimension: str, strides: list[Stride]) -> Criterion:
        return Criterion(dimension=str(dimension), strides=strides)

    def strides(self, *items: Any) -> list[Any]:
        return list(items)

    criteria = strides

    def single(self, number: str) -> Stride:
        return Stride(start=int(number), stop=int(number) + 1)

    def span(self, start: str | None, stop: str | None, step: str | None = None) -> Stride:
        return Stride(start=int(start or 0), stop=int(stop) if stop else None, step=int(step or 0))


def _unquoted(name: str) -> str:
    return name[1:-1] if name[0] in "'\"" else str(name)


@functools.cache
def _parser() -> lark.Lark:
    return lark.Lark(_GRAMMAR, parser="lalr")


def parse(line: str) -> Command:
    """Read a command, or raise `CommandError`."""
    try:
        return _Builder().transform(_parser().parse(line))
    except lark.UnexpectedInput as error:
        is_cut_short = isinstance(error, lark.UnexpectedToken) and error.token.type == "$END"
        position = len(line) if is_cut_short else error.pos_in_stream or 0
        raise CommandError(line, position, _acceptable_after(line[:position])) from None


def _acceptable_after(beginning: str) -> set[str]:
    """Return the tokens that may follow. Lark's error lists too many: LALR merges its states."""
    parser: Any = _parser().parse_interactive(beginning)
    parser.exhaust_lexer()
    return set(parser.accepts())
