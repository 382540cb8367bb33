"""Servers on loopback: a bare one, and enough of W&B's for its real client."""

import contextlib
import gzip
import json
import re
import threading
from collections import defaultdict
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

KEY = "5ec2e7" * 6 + "abcd"


@contextlib.contextmanager
def handling(handler):
    """Yields the address."""
    handler.log_message = lambda *_: None
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def serving(answer):
    """`answer(method, path, body)` returns the status and the body."""

    class Handler(BaseHTTPRequestHandler):
        def handle_any(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            status, reply = answer(self.command, self.path, gzip.decompress(body) if body[:2] == b"\x1f\x8b" else body)
            with contextlib.suppress(OSError):
                self.send_response(status)
                self.send_header("Content-Length", str(len(reply)))
                self.end_headers()
                self.wfile.write(reply)

        do_GET = do_POST = do_PUT = handle_any

    return handling(Handler)


class Wandb:
    """`fault` is None, "429", "hang", or "stream 429" for a failure after runs have started."""

    def __init__(self):
        self.fault, self.url, self.released = None, None, threading.Event()
        self.runs, self.history, self.files = defaultdict(dict), defaultdict(list), defaultdict(dict)
        self.summaries, self.finished = {}, []

    def environment(self):
        addresses = {"WANDB_BASE_URL": self.url, "WANDB_X_STATS_COREWEAVE_METADATA_BASE_URL": self.url}
        return {**addresses, "WANDB_API_KEY": KEY, "WANDB_ERROR_REPORTING": "false"}

    def __call__(self, method, path, body):
        if self.fault == "hang":
            self.released.wait(300)
        if self.fault in ("429", "hang") or (self.fault == "stream 429" and "file_stream" in path):
            return 429, b"{}"
        if method == "PUT":
            _, _, run, name = path.split("/", 3)
            self.files[run][name] = body
        elif path.endswith("file_stream"):
            self._stream(path.split("/")[-2], json.loads(body))
        elif path.endswith("graphql"):
            request = json.loads(body)
            operation = re.search(r"(?:query|mutation)\s+(\w+)", request["query"])[1]
            return 200, json.dumps({"data": self._graphql(operation, request.get("variables") or {})}).encode()
        return 200, b'{"exitcode": null, "limits": {}}'

    def _stream(self, run, request):
        files = request.get("files") or {}
        if chunk := files.get("wandb-history.jsonl"):
            self.history[run][chunk["offset"] : chunk["offset"] + len(chunk["content"])] = map(
                json.loads, chunk["content"]
            )
        if chunk := files.get("wandb-summary.json"):
            self.summaries[run] = json.loads(chunk["content"][-1])
        if request.get("complete"):
            self.finished.append(run)

    def _graphql(self, operation, variables):
        project = {"id": "p", "name": "psgd", "entity": {"id": "e", "name": "me"}}
        name = variables.get("name")
        if operation == "UpsertBucket":
            name = name or variables["id"]
            self.runs[name].update({key: value for key, value in variables.items() if value is not None})
            bucket = {
                "id": name,
                "name": name,
                "displayName": name,
                "project": project,
                "historyLineCount": len(self.history[name]),
            }
            return {"upsertBucket": {"bucket": bucket, "inserted": True}}
        if operation == "RunResumeStatus":
            rows = self.history[name]
            bucket = {"id": name, "name": name, "config": "{}", "summaryMetrics": "{}", "eventsTail": "[]", "tags": []}
            bucket |= {
                "historyLineCount": len(rows),
                "eventsLineCount": 0,
                "logLineCount": 0,
                "wandbConfig": '{"t": 1}',
            }
            bucket["historyTail"] = json.dumps([json.dumps(row) for row in rows[-1:]])
            return {"model": {**project, "bucket": bucket if name in self.runs else None}}
        if operation == "CreateRunFiles":
            files = [
                {"name": file, "uploadUrl": f"{self.url}/upload/{variables['run']}/{file}"}
                for file in variables["files"]
            ]
            return {"createRunFiles": {"runID": variables["run"], "uploadHeaders": [], "files": files}}
        if operation == "ArtifactType":
            return {"project": {"artifact": None}}
        if operation == "CreateArtifact":  # Known content needs no upload. Tables are also plain files of their run.
            return {"createArtifact": {"artifact": {"id": "a", "state": "COMMITTED", "artifactSequence": {}}}}
        if operation == "ServerFeaturesQuery":
            return {"serverInfo": {"features": []}}
        viewer = {"id": "u", "entity": "me", "username": "me", "flags": "{}", "teams": {"edges": []}}
        return {"viewer": viewer} if "Viewer" in operation else {}
