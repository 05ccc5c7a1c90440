"""Draw demo.svg from a real `harness-host demo` on a terminal: python docs/draw_demo.py [FILE]"""

import os
import pty
import re
import subprocess
import sys
import termios
from contextlib import suppress
from html import escape
from pathlib import Path
from tempfile import TemporaryDirectory

from rich.console import Console
from rich.text import Text

COLUMNS, CELL, LINE, MARGIN, TITLE_BAR = 78, 8.4, 20, 22, 34
FONTS = "ui-monospace, Menlo, Consolas, 'DejaVu Sans Mono', monospace"
PAPER, INK, DIM = "#14171c", "#e3e7ed", "#8d96a3"
COLOURS = {1: "#f47067", 2: "#6bc46d", 3: "#daaa3f", 6: "#56d4dd"}


def record(home: str) -> str:
    master, slave = pty.openpty()
    termios.tcsetwinsize(slave, (50, COLUMNS))
    env = {"HOME": home, "PATH": os.defpath, "LANG": "C.UTF-8", "TERM": "xterm-256color"}
    command = [sys.executable, "-m", "harness_host", "demo"]
    written = b""
    with subprocess.Popen(command, stdin=slave, stdout=slave, stderr=slave, env=env) as demo:
        os.close(slave)
        with suppress(OSError):  # How Linux reports the end of a terminal's output.
            while chunk := os.read(master, 65536):
                written += chunk
    if demo.returncode:
        sys.exit(f"the demo failed:\n{written.decode()}")
    return written.decode()


def final_screen(written: str) -> list[Text]:
    """Apply the few cursor movements with which the spinner erases itself."""
    rows, row = [""], 0
    for piece in re.split(r"(\n|\r|\x1b\[(?:1A|2K|\?25[hl]))", written):
        if piece == "\n":
            row += 1
            rows += [""] * (row == len(rows))
        elif piece == "\x1b[1A":
            row -= 1
        elif piece == "\x1b[2K":
            rows[row] = ""
        elif not piece.startswith(("\r", "\x1b[?")):
            rows[row] += piece
    return list(Text.from_ansi("\n".join(rows).rstrip()).split(allow_blank=True))


def spans(line: Text) -> str:
    drawn = ""
    for text, style, _ in line.render(Console()):
        colour = COLOURS.get(style.color.number) if style and style.color else None
        fill = colour or (DIM if style and style.dim else INK)
        bold = ' font-weight="bold"' if style and style.bold else ""
        italic = ' font-style="italic"' if style and style.italic else ""
        drawn += f'<tspan fill="{fill}"{bold}{italic}>{escape(text)}</tspan>'
    return drawn


def draw(lines: list[Text]) -> str:
    width, height = round(COLUMNS * CELL) + 2 * MARGIN, TITLE_BAR + len(lines) * LINE + MARGIN
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}"'
        f' viewBox="0 0 {width} {height}" font-family="{FONTS}" font-size="14" role="img">',
        "<title>harness-host demo: reasoning, two shell commands, a plan and the answer</title>",
        f'<rect width="{width}" height="{height}" rx="8" fill="{PAPER}"/>',
        *(f'<circle cx="{MARGIN + 5 + 18 * n}" cy="19" r="5" fill="#3a414b"/>' for n in range(3)),
    ]
    for number, line in enumerate(lines, 1):
        line.rstrip()
        if line.plain:
            y = TITLE_BAR + number * LINE
            parts.append(f'<text x="{MARGIN}" y="{y}" xml:space="preserve">{spans(line)}</text>')
    return "\n".join([*parts, "</svg>\n"])


if __name__ == "__main__":
    target = Path(sys.argv[1]) if sys.argv[1:] else Path(__file__).with_name("demo.svg")
    typed = Text.assemble(("$ ", "dim"), ("harness-host demo", "bold"))
    with TemporaryDirectory() as home:
        target.write_text(draw([typed, *final_screen(record(home))]), encoding="utf-8")
