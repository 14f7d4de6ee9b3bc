"""Runs the reporting commands in this process, and reads what they print."""

from typer.testing import CliRunner

from vlmprep.cli import app

HOSTILE = (
    "</script><script>alert(1)</script><img src='pixel.png'>{{ 7 * 7 }}[red]\x1b[31m\x1b]0;title\x07\r\u202e"
    "\n LEARN ┃ forged\u2028 LEARN ┃ forged"
)


def command(*arguments):
    """Run a command in this process and return its result. The command's own errors are raised."""
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result


def marked(output, word="LEARN"):
    """Return the text on the lines that have this word in the margin."""
    lines = [line[9:] for line in output.splitlines() if line[:6].strip() == word]
    return "".join(lines).replace("↵", "\n")
