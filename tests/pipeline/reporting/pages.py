"""Extracts content from the generated HTML."""

import base64
import io
import re
from html import unescape

import numpy as np
from PIL import Image


def get_section(page, title):
    return page.partition(f"<h2>{title}")[2].partition("<h2>")[0]


def decode_images(html):
    contents = re.findall(r"data:image/\w+;base64,([^']+)", html)
    return [np.asarray(Image.open(io.BytesIO(base64.b64decode(x)))) for x in contents]


def parse_table(html):
    """The first table, as the cells of each row by column name."""
    header, *rows = (
        [unescape(cell) for cell in re.findall(r"<t[dh][^>]*>([^<]*)", row)]
        for row in html.partition("</table>")[0].split("<tr>")[1:]
    )
    return [dict(zip(header, row, strict=True)) for row in rows]
