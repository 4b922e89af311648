"""HTML fragments. All text is escaped."""

from collections.abc import Iterable, Sequence
from html import escape
from typing import Any, Self


class HtmlText(str):
    """A string that a notebook displays as `html`."""

    html: str

    def __new__(cls, text: str, html: str = "") -> Self:
        self = super().__new__(cls, text)
        self.html = html
        return self

    def _repr_html_(self) -> str:
        return self.html


def render_table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    head = "".join(f"<th>{escape(name)}</th>" for name in header)
    body = "".join(f"<tr>{render_cells(row)}" for row in rows)
    return f"<table><tr>{head}{body}</table>"


def render_cells(values: Iterable[Any]) -> str:
    return "".join(f"<td>{escape(format_value(value))}</td>" for value in values)


def render_row(fragments: Iterable[str]) -> str:
    """The HTML `fragments` side by side, wrapped to the page's width."""
    return f"<div class=row>{''.join(fragments) or 'None.'}</div>"


def render_section(title: str, fragments: Iterable[str]) -> str:
    return f"<h2>{escape(title)}</h2>{render_row(fragments)}"


def render_note(text: str) -> str:
    return f"<p><small>{escape(text)}</small></p>"


def format_value(value: Any) -> str:
    return f"{value:.4f}" if isinstance(value, float) else "" if value is None else str(value)
