import hashlib
import os
import time
from http.server import BaseHTTPRequestHandler

import pytest
from servers import handling

from psgd_bench.suites.data import downloads

CONTENT = os.urandom(3000)


def server(requests, budgets, ranges=True):
    """Sends only budgets[i] bytes of its answer to request i."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            start = int(self.headers.get("Range", "bytes=0-")[6:-1]) * ranges
            budget = budgets[len(requests)]
            requests.append(start)
            self.send_response(416 if start >= len(CONTENT) else 206 if start else 200)
            self.send_header("Content-Length", str(len(CONTENT[start:])))
            self.end_headers()
            for offset in range(start, min(start + budget, len(CONTENT)), 500):
                time.sleep(0.01)
                self.wfile.write(CONTENT[offset : offset + 500])

    return handling(Handler)


def fetch(url, folder):
    return downloads.download([url], folder / "file", "md5", hashlib.md5(CONTENT).hexdigest()).read_bytes()


def test_a_broken_download_continues_in_this_run_and_the_next(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(downloads, "PROGRESS_SECONDS", 0)
    with server(requests := [], [1000, 500, 0, 9999]) as url:
        with pytest.raises(ValueError, match=r"closed early.*same command continues"):
            fetch(url, tmp_path)
        assert fetch(url, tmp_path) == CONTENT
    assert requests == [0, 1000, 1500, 1500] and "downloading file: 0.0 of 0.0 MB" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("left", "ranges", "asked"),
    [(CONTENT[:500], False, [0]), (b"wrong", True, [5, 0]), (CONTENT, True, [3000])],
    ids=["no ranges", "a damaged start", "all there"],
)
def test_what_an_earlier_run_left(tmp_path, left, ranges, asked):
    (tmp_path / "file.part").write_bytes(left)
    with server(requests := [], [9999] * 2, ranges) as url:
        assert fetch(url, tmp_path) == CONTENT
    assert requests == asked
