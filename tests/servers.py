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
    """`answer(method, path, body)` returns the status and the body. A status of None drops the connection."""

    class Handler(BaseHTTPRequestHandler):
        def handle_any(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            status, reply = answer(self.command, self.path, gzip.decompress(body) if body[:2] == b"\x1f\x8b" else body)
            if status is None:
                return
            with contextlib.suppress(OSError):
                self.send_response(status)
                self.send_header("Content-Length", str(len(reply)))
                self.end_headers()
                self.wfile.write(reply)

        do_GET = do_POST = do_PUT = handle_any

    return handling(Handler)


class Wandb:
    """`fault` is None, "401", "429", "hang", "drop", "flaky", or as "stream 429" and "files 403"
    a status for runs that have started.

    `refusals` has, by the id of a run, the status and the message with which it is turned down.
    """

    def __init__(self):
        self.fault, self.url, self.released = None, None, threading.Event()
        self.runs, self.history, self.files = defaultdict(dict), defaultdict(list), defaultdict(dict)
        self.summaries, self.finished = {}, []
        self.refusals, self._seen = {}, set()

    def environment(self):
        addresses = {"WANDB_BASE_URL": self.url, "WANDB_X_STATS_COREWEAVE_METADATA_BASE_URL": self.url}
        return {**addresses, "WANDB_API_KEY": KEY, "WANDB_ERROR_REPORTING": "false"}

    def __call__(self, method, path, body):
        if self.fault == "hang":
            self.released.wait(300)
        if self.fault == "drop" or (self.fault == "flaky" and (path, body) not in self._seen):
            self._seen.add((path, body))
            return None, b""
        if self.fault == "401":
            return 401, b'{"errors": [{"message": "user is not logged in"}]}'
        if self.fault in ("429", "hang"):
            return 429, b"{}"
        if str(self.fault).startswith("stream") and "file_stream" in path:
            return int(self.fault.split()[1]), b"{}"
        if method == "PUT" and self.fault == "files 403":
            return 403, b""
        if method == "PUT":
            _, _, run, name = path.split("/", 3)
            self.files[run][name] = body
        elif path.endswith("file_stream"):
            self._stream(path.split("/")[-2], json.loads(body))
        elif path.endswith("graphql"):
            request = json.loads(body)
            operation = re.search(r"(?:query|mutation)\s+(\w+)", request["query"])[1]
            variables = request.get("variables") or {}
            if operation == "UpsertBucket" and (refusal := self.refusals.get(variables.get("name"))):
                return refusal[0], json.dumps({"errors": [{"message": refusal[1]}]}).encode()
            return 200, json.dumps({"data": self._graphql(operation, variables)}).encode()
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
