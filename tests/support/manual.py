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
# Makes `python` and `mesh` in a page's shell blocks use the interpreter that runs the tests.
_SHELL = f"""
python() {{ {shlex.quote(sys.executable)} "$@"; }}
mesh() {{ python -m mesh_client.cli "$@"; }}
"""


@dataclass(frozen=True)
class Block:
    """A fenced code block, with the marker that precedes it, if any."""

    language: str
    text: str
    line: int
    """The line of the page on which the block's text starts, counted from 1."""
    marker: str = ""
    detail: str = ""

    @property
    def runs(self):
        return self.marker == "run" or (self.language, self.marker) == ("python", "")

    @property
    def statements(self):
        """The code that the block adds to the page's script, in at most as many lines."""
        if self.marker == "file":
            path = f"__import__('pathlib').Path({self.detail!r})"
            return f"{path}.parent.mkdir(exist_ok=True); {path}.write_text({self.text!r})\n"
        if self.marker == "run":
            return f"__import__('subprocess').check_call({['bash', '-euc', _SHELL + self.text]})\n"
        return self.text if self.runs else ""

    @property
    def output(self):
        """The text that the block expects the page's script to print."""
        if self.language == "output":
            return self.text
        code = self.text if self.runs else ""
        return "".join(re.findall(r"^ *print\(.*\)  # (.*\n)", code, re.MULTILINE))


class Page:
    """One Markdown file of the manual."""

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
    def opening(self):
        """The blocks before the page's second heading, or none unless a paragraph comes first."""
        kinds = [token.type for token in self._tokens]
        if kinds[:4] != ["heading_open", "inline", "heading_close", "paragraph_open"]:
            return []
        first_section = itertools.takewhile(lambda kind: kind != "heading_open", kinds[1:])
        return self.blocks[: list(first_section).count("fence")]

    @property
    def script(self):
        """The page as a Python script with the page's line numbers, for readable tracebacks."""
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
        """The text of each piece of inline code."""
        return [token.content for token in self._inline("code_inline")]

    @property
    def links(self):
        images = [token.attrs["src"] for token in self._inline("image")]
        return [token.attrs["href"] for token in self._inline("link_open")] + images

    @property
    def anchors(self):
        """The link anchors that GitHub makes from the page's headings."""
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
    for path in [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/**/*.md"))]
}
