"""The manual's pages, and the code blocks in them."""

import re
import textwrap

from support.processes import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
FENCE = re.compile(r"^( *)(```+|~~~+)([^\n]*)\n(.*?)^ *\2", re.M | re.S)


def fences_in(text):
    """Each fenced block's label and code."""
    return [(label, textwrap.dedent(code)) for _, _, label, code in FENCE.findall(text)]
