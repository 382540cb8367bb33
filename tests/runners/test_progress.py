"""A run as a terminal of 80 columns shows it."""

import contextlib
import fcntl
import os
import pty
import re
import signal
import struct
import subprocess
import sys
import termios

import pyte
import pytest
from harness_tools import header, write

SLOW = header("""
    import time, warnings
    class Slow(Problem):
        def model(self):
            return torch.nn.Linear(2, 1)
        def loss(self, model, batch):
            return model(torch.ones(2)).square().sum() + 1
        def test(self, model):
            time.sleep(0.5)
            warnings.warn("mind the gap")
            print("tested")
            return {}
""")
SUITE = "problems: [p.py:Slow]\noptimizers: [accsgd]\nsteps: 5\nseeds: 5\ntuning: {budget: 9}"
RUN = "from psgd_bench.runners import run_suite; run_suite('s.yaml', 'out', workers=1, report={})"
# A report takes seconds. This one takes as long as the display needs to show it.
REPORT = "import time, psgd_bench.results.report.page as page; page.write_report = lambda _: time.sleep(1) or {}; "
QUIET = "import sys; sys.excepthook = lambda kind, *_: print(kind.__name__); "
# A shell that runs the tests in the background has them ignore ^C.
QUIET += "import signal; signal.signal(signal.SIGINT, signal.default_int_handler); "


def watched(folder, program, interrupt_at=None):
    """Every line that the screen has shown, and those that it shows at the end."""
    ours, theirs = pty.openpty()
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", 50, 80, 0, 0))
    environment = {name: x for name, x in os.environ.items() if name not in ("COLUMNS", "LINES")} | {"TERM": "xterm"}
    streams = dict.fromkeys(["stdin", "stdout", "stderr"], theirs)
    process = subprocess.Popen([sys.executable, "-c", QUIET + program], cwd=folder, env=environment, **streams)
    os.close(theirs)
    screen, seen = pyte.Screen(80, 50), set()
    stream = pyte.ByteStream(screen)
    try:
        with contextlib.suppress(OSError):  # That is how a pty ends.
            while data := os.read(ours, 4096):
                stream.feed(data)
                seen.update(line.rstrip() for line in screen.display)
                if interrupt_at and any(interrupt_at in line for line in seen):
                    os.write(ours, b"^C")
                    interrupt_at = None
                if b"^C" in data:  # The key is echoed first.
                    process.send_signal(signal.SIGINT)
    finally:
        process.kill()
        process.wait()
        os.close(ours)
    assert not screen.cursor.hidden
    return seen, "\n".join(line.rstrip() for line in screen.display).strip()


def is_clean(text):
    return not re.search(r"[━╸╺]|\d+/\d+$| left|to run|report|\n\n", text.replace(os.sep + "report", ""), re.M)


@pytest.fixture
def folder(tmp_path):
    write(tmp_path / "p.py", SLOW)
    return write(tmp_path / "s.yaml", SUITE).parent


def test_one_line_shows_the_whole_run_and_only_messages_stay(folder):
    seen, end = watched(folder, REPORT.format(None) + RUN.format(True))
    assert any(re.fullmatch(r"[━╸╺ ]{12} +(about|\d+ to) \d+ s left; final trials: \d/5", line) for line in seen)
    assert any(re.fullmatch("━{12} +writing the report", line) for line in seen)
    assert "mind the gap" in end.replace("\n", "") and end.splitlines().count("tested") >= 5 and is_clean(end), end

    write(folder / "p.py", SLOW.replace("+ 1", "+ 2").replace("0.5", "0"))
    _, end = watched(folder, RUN.format(False))
    assert end.count("stored trials run again: problem source changed") == end.count("changed: p.py") == 1
    assert is_clean(end), end


@pytest.mark.parametrize(("at", "error"), [(" left; final", "KeyboardInterrupt"), (None, "ZeroDivisionError")])
def test_a_run_that_breaks_off_leaves_no_litter(folder, at, error):
    seen, end = watched(folder, REPORT.format("1 / 0") + RUN.format(True), at)
    assert any("━" in line for line in seen) and is_clean(end) and end.splitlines()[-1] == error, end


def test_a_log_keeps_its_lines_even_in_colour(folder):
    write(folder / "p.py", SLOW.replace("0.5", "0"))
    environment = os.environ | {"FORCE_COLOR": "1", "TERM": "xterm"}
    done = subprocess.run([sys.executable, "-c", RUN.format(False)], cwd=folder, env=environment, capture_output=True)
    assert b"final trials: 5 to run (5 new), 0 stored\n" in done.stderr and b"\x1b" not in done.stderr
