"""Assembles the page, which is one document whether it is served or exported.

It carries its styles and scripts inline, under a nonce that is new each time. Each script stays an
ES module of its own: an import map gives it to the others as a `data:` URL.
"""

import base64
import json
import secrets
import string
from dataclasses import dataclass
from pathlib import Path

_STATIC = Path(__file__).parent / "static"
_UPLOT = Path(__file__).parent / "vendor" / "uplot-1.6.32"


@dataclass(frozen=True)
class Page:
    """A document, and the Content-Security-Policy that it names."""

    html: str
    policy: str


def build_page(exported: object = None) -> Page:
    """Return the page. With `exported` it shows that data, and may connect to nothing."""
    nonce = secrets.token_urlsafe()
    directives = [
        "default-src 'none'",
        f"script-src 'nonce-{nonce}'",
        f"style-src 'nonce-{nonce}'",
        "connect-src 'self'" if exported is None else "connect-src 'none'",
        "img-src data:",
        "base-uri 'none'",
        "form-action 'none'",
        # The browser then refuses to parse any string as markup.
        "require-trusted-types-for 'script'",
        "trusted-types 'none'",
    ]
    policy = "; ".join(directives)
    styles = [_UPLOT / "uPlot.min.css", *sorted(_STATIC.glob("styles/*.css"))]
    modules = {f"dashboard/{path.name}": _data_url(path) for path in _STATIC.glob("scripts/*.js")}
    html = string.Template(_read(_STATIC / "index.html")).substitute(
        policy=policy,
        nonce=nonce,
        styles="\n".join(map(_read, styles)),
        uplot=f"/*\n{_read(_UPLOT / 'LICENSE')}\n*/\n{_read(_UPLOT / 'uPlot.iife.min.js')}",
        modules=_inline_json({"imports": modules}),
        exported=_inline_json(exported),
    )
    return Page(html, policy)


def _read(path: Path) -> str:
    return path.read_text(encoding="utf-8")


def _data_url(script: Path) -> str:
    named = script.read_bytes() + f"//# sourceURL=dashboard/{script.name}".encode()
    return f"data:text/javascript;base64,{base64.b64encode(named).decode()}"


def _inline_json(value: object) -> str:
    """Return JSON without a `<`, so that no string in it can end its `<script>` element."""
    return json.dumps(value, separators=(",", ":"), allow_nan=False).replace("<", "\\u003c")
