"""Shards, a small tokenizer and a web server that misbehaves on request."""

import copy
import hashlib
import json
import re
import threading
import time
from contextlib import contextmanager
from functools import cache
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import zstandard
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from jobs.contract.data import ReadingSettings
from jobs.contract.shards import Input
from jobs.data.documents import Reader
from jobs.data.indexed import read_tokens
from tests.conftest import unavailable

EOD = "<|endoftext|>"
TEXTS = [
    "The first document.\nIt has two lines.",
    'Ünïcödé, 日本語, an emoji 🙂, "quotes" and a line separator \u2028 inside.',
    f"A literal {EOD} stays text.",
    "  Spaces around it, and \u0085 \x0b \r\n breaks. ",
]


def jsonl(texts=TEXTS, subset="Pile-CC", **options):
    records = ({"text": text, "meta": {"pile_set_name": subset}} for text in texts)
    return "".join(json.dumps(record, **options) + "\n" for record in records).encode()


def shard(texts=TEXTS, subset="Pile-CC"):
    return zstandard.compress(jsonl(texts, subset))


def save(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)
    return path


def read(path, cores=1, **settings):
    """The file's documents, and what was irregular."""
    reader = Reader([Input(path=str(path), label=path.name)], ReadingSettings(**settings), cores=cores)
    return [text.decode() for batch in reader.batches() for text in batch.texts], reader.irregular


@cache
def small_tokenizer():
    """The text of a byte-level BPE's tokenizer.json."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=600, special_tokens=[EOD], initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator([Path(__file__).read_text(), "it's he's she's " * 50], trainer)
    return tokenizer.to_str()


def gpt2_file(name="tokenizer.json"):
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download("openai-community/gpt2", name))
    except OSError as error:
        unavailable(f"the hub can't be reached: {type(error).__name__}")


def right_ids(definition, texts, eod=EOD, match_special_tokens=False):
    """Each document's ids by `tokenizers`, with the end-of-document token."""
    tokenizer = Tokenizer.from_str(definition)
    tokenizer.encode_special_tokens = not match_special_tokens
    encodings = tokenizer.encode_batch(texts, add_special_tokens=False)
    return [[*encoding.ids, tokenizer.token_to_id(eod)] for encoding in encodings]


def assert_holds(prefixes, rows):
    stored = np.concatenate([read_tokens(str(prefix)) for prefix in prefixes])
    assert stored.tolist() == [token for row in rows for token in row]


class Site:
    """Serves `files`. `meddle(request)` may answer a request itself, and then returns True."""

    def __init__(self):
        self.files = {}
        self.requests = []
        self.sent = 0
        self.meddle = lambda request: False
        self.ranges = True
        self.url = ""


class Request(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        site = self.server.site
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.name, self.arrived = self.path.partition("?")[0].lstrip("/"), time.monotonic()
        self.is_probe = self.headers.get("Range") == "bytes=0-0"
        site.requests.append(copy.copy(self))
        if not site.meddle(self):
            self.serve(site.files.get(self.name))

    do_HEAD = do_POST = do_GET

    def serve(self, content, cut_after=None, **headers):
        if content is None:
            return self.answer(404, b"<html>Not found</html>")
        headers = {"ETag": f'"{hashlib.md5(content).hexdigest()}"'} | headers
        wanted = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))
        if not (wanted and self.server.site.ranges):
            return self.answer(200, content, cut_after, **headers)
        start = int(wanted[1])
        part = content[start : int(wanted[2] or len(content)) + 1]
        headers["Content-Range"] = f"bytes {start}-{start + len(part) - 1}/{len(content)}"
        return self.answer(206, part, cut_after, **headers)

    def answer(self, status, body=b"", cut_after=None, **headers):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **headers}.items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        self.close_connection = cut_after is not None
        if self.command != "HEAD":
            self.server.site.sent += len(body[:cut_after])
            self.wfile.write(body[:cut_after])
        return True

    def log_message(self, *_):
        pass


class _Server(ThreadingHTTPServer):
    request_queue_size = 128

    def handle_error(self, request, address):
        """Clients hang up on purpose."""


@contextmanager
def serving():
    with _Server(("127.0.0.1", 0), Request) as server:
        site = server.site = Site()
        site.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield site
        finally:
            server.shutdown()
