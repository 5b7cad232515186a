"""Reads the README and the pages of docs/, and turns each into the script that it shows.

A page's `python` blocks run in order. What they must print is given by `output` blocks and by
comments on lines that start with `print(`; there `...` stands for any text. A comment on the line
before a block, which readers do not see, changes what is done with it:

    <!-- file: PATH -->       it is saved as that file, at that point of the script
    <!-- run -->              this `sh` block runs at that point
    <!-- not run: REASON -->  it is only compiled, and its imports and calls are checked
"""

import functools
import itertools
import re
import shlex
import sys
from dataclasses import dataclass
from pathlib import Path

from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[2]

_MARKER = re.compile(r"<!-- (run|file|not run)(?:: (\S.*))? -->\n?")
_MESH = f'mesh() {{ {shlex.quote(sys.executable)} -m mesh_client.cli "$@"; }}\n'


@dataclass(frozen=True)
class Block:
    language: str
    text: str
    line: int
    """That of its first line of text, counted from 1."""
    marker: str = ""
    detail: str = ""

    @property
    def runs(self):
        return self.marker == "run" or (self.language, self.marker) == ("python", "")

    @property
    def statements(self):
        """What it adds to its page's script. That is never more lines than it takes on the page."""
        if self.marker == "file":
            path = f"__import__('pathlib').Path({self.detail!r})"
            return f"{path}.parent.mkdir(exist_ok=True); {path}.write_text({self.text!r})\n"
        if self.marker == "run":
            return f"__import__('subprocess').check_call({['bash', '-euc', _MESH + self.text]})\n"
        return self.text if self.runs else ""

    @property
    def output(self):
        if self.language == "output":
            return self.text
        code = self.text if self.runs else ""
        return "".join(re.findall(r"^ *print\(.*\)  # (.*\n)", code, re.MULTILINE))


class Page:
    def __init__(self, path):
        self.path = path
        self._tokens = MarkdownIt().enable("table").parse(path.read_text())

    @functools.cached_property
    def blocks(self):
        found = []
        for before, token in zip([None, *self._tokens], self._tokens, strict=False):
            if token.type == "fence":
                marker = _marker_of(before)
                found.append(Block(token.info, token.content, token.map[0] + 2, *marker))
        return found

    @property
    def script(self):
        """Its line numbers are the page's, so a traceback points into the page."""
        script = ""
        for block in self.blocks:
            script += "\n" * (block.line - 1 - script.count("\n")) + block.statements
        return script

    @property
    def output(self):
        return "".join(block.output for block in self.blocks)

    @property
    def commands(self):
        """The words of each command in `sh` blocks and after a `$` prompt, less its variables."""
        for block in self.blocks:
            prompted = "\n".join(re.findall(r"^\$ (.*)", block.text, re.MULTILINE))
            yield from _commands(block.text if block.language == "sh" else prompted)

    @property
    def spans(self):
        return [token.content for token in self._inline("code_inline")]

    @property
    def links(self):
        images = [token.attrs["src"] for token in self._inline("image")]
        return [token.attrs["href"] for token in self._inline("link_open")] + images

    @property
    def anchors(self):
        """As GitHub makes them from headings."""
        pairs = zip(self._tokens, self._tokens[1:], strict=False)
        titles = [title.content for token, title in pairs if token.type == "heading_open"]
        return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}

    def _inline(self, kind):
        return [
            child for token in self._tokens for child in token.children or () if child.type == kind
        ]


def _marker_of(token):
    if token is None or token.type != "html_block":
        return ()
    match = _MARKER.fullmatch(token.content)
    if not match or (match[1] == "run") != (match[2] is None):
        raise ValueError(f"line {token.map[0] + 1} is no marker: {token.content!r}")
    return match.groups("")


def _commands(text):
    text = re.sub(r"(^| )# .*", "", text.replace("\\\n", " "), flags=re.MULTILINE)
    lexer = shlex.shlex(text, posix=True, punctuation_chars="|&;<>\n")
    lexer.whitespace, lexer.whitespace_split, lexer.commenters = " ", True, ""
    for is_command, words in itertools.groupby(lexer, lambda word: bool(word.strip("|&;<>\n"))):
        if is_command:
            yield list(itertools.dropwhile(re.compile(r"\w+=").match, words))


PAGES = {
    str(path.relative_to(ROOT)): Page(path)
    for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
}
