"""A stand-in for Hugging Face's hub on the loopback address, with only what an upload calls."""

import base64
import hashlib
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs

TOKEN = "hf_planted"


class Hub(ThreadingHTTPServer):
    """Has room for one repository."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.private, self.files, self.blobs, self.commits, self.garbles = None, {}, {}, 0, False

    def create(self, body):
        if self.private is None:
            asked = json.loads(body)
            self.private = asked.get("private") or asked.get("visibility") == "private"
        return {"url": f"{self.url}/us/gpt"}

    def preupload(self, body):
        modes = {f["path"]: "lfs" if f["size"] > 1000 else "regular" for f in json.loads(body)["files"]}
        return {
            "files": [{"path": p, "uploadMode": mode, "shouldIgnore": False} for p, mode in modes.items()]
        }

    def batch(self, body):
        wanted = json.loads(body)["objects"]
        return {"objects": [each | {"actions": {"upload": {"href": f"{self.url}/blob"}}} for each in wanted]}

    def blob(self, body):
        self.blobs[hashlib.sha256(body).hexdigest()] = body + b"!" * self.garbles
        return {}

    def commit(self, body):
        for line in map(json.loads, body.splitlines()):
            key, value = line["key"], line["value"]
            if key == "file":
                self.files[value["path"]] = base64.b64decode(value["content"])
            elif key == "lfsFile":
                self.files[value["path"]] = self.blobs[value["oid"]]
            elif key == "deletedFile":
                del self.files[value["path"]]
        self.commits += 1
        return {"commitUrl": f"{self.url}/us/gpt/commit/{'a' * 40}", "commitOid": "a" * 40}

    def paths_info(self, body):
        return [_described(path, self.files[path]) for path in parse_qs(body.decode())["paths"]]

    def info(self, _):
        return {"id": "us/gpt", "private": self.private, "siblings": [{"rfilename": f} for f in self.files]}


def _described(path, content):
    blob = hashlib.sha1(b"blob %d\0%b" % (len(content), content)).hexdigest()
    lfs = {"size": len(content), "oid": hashlib.sha256(content).hexdigest(), "pointerSize": 1}
    return {
        "type": "file",
        "path": path,
        "size": len(content),
        "oid": blob,
        "lfs": lfs if len(content) > 1000 else None,
    }


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        words = ("create", "preupload", "batch", "blob", "commit", "paths-info")
        call = next((word for word in words if f"/{word}" in self.path), "info").replace("-", "_")
        allowed = call == "blob" or self.headers.get("Authorization") == f"Bearer {TOKEN}"
        answer = json.dumps(getattr(self.server, call)(body) if allowed else {"error": "Who?"}).encode()
        self.send_response(200 if allowed else 401)
        self.send_header("Content-Length", str(len(answer)))
        self.end_headers()
        self.wfile.write(answer)

    do_GET = do_PUT = do_POST

    def log_message(self, *_):
        pass


@contextmanager
def serving():
    with Hub() as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        yield hub
        hub.shutdown()
