"""The HTML report: one file that works offline. Text reaches the page only as JSON."""

import json
from pathlib import Path
from string import Template

from pytest_d4r.report.documents import Report, spell_infinities
from pytest_d4r.report.gallery import Gallery
from pytest_d4r.report.page_data import page_data

# They share one scope. The last one starts the page.
_SCRIPTS = (
    "dom",
    "address",
    "table",
    "numbers",
    "kinds",
    "packing",
    "samples",
    "elements",
    "histogram",
    "layers",
    "viewport",
    "panes",
    "gestures",
    "surface",
    "strips",
    "memory",
    "outputs",
    "code",
    "launch",
    "summary",
    "list",
    "page",
)


def to_html(report: Report, gallery: Gallery) -> str:
    run = spell_infinities(page_data(report, gallery.dropped))
    # Each launch's pictures are parsed only when it is opened.
    pictures = [
        _data_block(f"pictures-{number}", gallery.encoded[result.test])
        for number, result in enumerate(report.results)
        if result.test in gallery.encoded
    ]
    return Template(_asset("page.html")).substitute(
        style=_asset("page.css"),
        script="\n".join(_asset(f"{name}.js") for name in _SCRIPTS),
        run=_data_block("run", json.dumps(run, separators=(",", ":"))),
        pictures="\n".join(pictures),
    )


def _asset(name: str) -> str:
    return (Path(__file__).with_name("assets") / name).read_text("utf-8")


def _data_block(name: str, encoded: str) -> str:
    """With no `<` in it, nothing in the JSON can end the block."""
    escaped = encoded.replace("<", "\\u003c")
    return f'<script type="application/json" id="{name}">{escaped}</script>'
