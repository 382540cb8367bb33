import errno
import hashlib
import os
import time
from http.server import BaseHTTPRequestHandler
from unittest import mock

import pytest
from harness_tools import cli, write
from servers import handling, serving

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


@pytest.mark.filterwarnings("ignore:flock")
def test_a_file_system_without_flock_works(tmp_path):
    """Some clusters mount theirs so."""
    with server([], [9999]) as url, mock.patch("fcntl.flock", side_effect=OSError(errno.ENOSYS, "no flock")):
        assert fetch(url, tmp_path) == CONTENT


@pytest.mark.slow
def test_a_dry_run_names_every_download_and_makes_none(tmp_path):
    text, requests = b"to be, or not to be\n" * 200, []
    with serving(lambda _, path, __: requests.append(path) or (200, text)) as url:
        mirrors = f"""
            from torchvision import datasets
            from psgd_bench.suites.data import characters
            datasets.CIFAR10.url, datasets.CIFAR100.url = "{url}/10", "{url}/100"
            datasets.MNIST.mirrors, datasets.FashionMNIST.mirrors = ["{url}/m/"], ["{url}/f/"]
            characters.SHAKESPEARE_URL, characters.SHAKESPEARE_SHA256 = "{url}/s", "{hashlib.sha256(text).hexdigest()}"
        """
        write(tmp_path / "mirrors.py", mirrors)
        proxies = {"http_proxy": url, "https_proxy": url, "no_proxy": "127.0.0.1"}  # Nothing can leave this machine.
        environment = {**os.environ, **proxies, "PSGD_BENCH_DATA": str(tmp_path / "data")}

        def run(problems, *flags):
            top = "imports: [mirrors.py], steps: 1, seeds: 1, optimizers: [{name: accsgd, lr: 0.01}]"
            write(tmp_path / "s.yaml", f"{{{top}, problems: [{problems}]}}")
            return cli("run", "s.yaml", "--no-report", "--workers", "1", *flags, cwd=tmp_path, env=environment).stdout

        images = "{name: vit, sweep: {dataset: [digits, cifar10, cifar100, mnist, fashion_mnist]}}, cifar_resnet"
        said = run(f"{images}, gpt", "--dry-run")
        assert said.count(f"would download {url}/") == 11 and f"{url}/s to {tmp_path}/data/tinyshakespeare.txt" in said
        assert requests == [] and not (tmp_path / "data").exists()
        run("gpt")
        assert "in all: 0 to run, 1 stored" in run("gpt", "--dry-run") and requests == ["/s"]
