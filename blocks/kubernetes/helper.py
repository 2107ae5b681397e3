"""The pod through which the flow reaches the volume, and the one session that stays open to it."""

import logging
import threading
import time
import uuid
from collections.abc import Mapping
from contextlib import suppress

import websocket

from blocks.cluster import Unreachable
from blocks.disk_errors import ABSENT
from blocks.job import State
from blocks.kubernetes.api import Api, Refused
from blocks.kubernetes.fields import KubernetesFields
from blocks.kubernetes.objects import Pod
from blocks.kubernetes.pod_spec import (
    CONTAINER,
    ID_LABEL,
    NO_SIDECAR,
    Object,
    given,
    literal,
    own_labels,
    pod_spec,
    pull_secret,
    script,
)
from blocks.kubernetes.waiting import PendingPods, is_lasting_refusal
from blocks.secrets import resolve_secret
from blocks.shell_files import (
    EVERYTHING,
    RawResult,
    ShellFiles,
    raise_if_failed,
    raise_if_no_hard_links,
    require_absolute,
)
from jobs.contract.errors import Mistake, PretrainError
from jobs.contract.failures import Cause

_HELPER_LABEL = "pretrain-flows/helper"
_STDIN, _STDOUT = b"\0", b"\1"
_FRAME_BYTES = 1 << 18
_QUIET_SECONDS = 30
_START_SECONDS = 1800
"""NVIDIA's images have over 10 GB."""


class Helper:
    """Each connection has its own pod, so closing one harms no other flow."""

    def __init__(self, settings: KubernetesFields, api: Api) -> None:
        if settings.helper_image and not settings.helper_image.startswith("nvcr.io/"):
            # Then `status` and `cancel` work where the key isn't at hand.
            settings = settings.model_copy(update={"ngc_key": ""})
        self._settings, self._api = settings, api
        self._name = ""
        self._session: websocket.WebSocket | None = None
        self._lock = threading.Lock()

    def ask(self, request: str, path: str, content: bytes = b"", repeatable: bool = True) -> RawResult:
        """Send one request of `files.sh`. The pod may have expired or been evicted since the last."""
        with self._lock:
            if self._session:
                with suppress(Unreachable):
                    if repeatable:
                        return self._exchange(request, path, content)
                    self._exchange("ping", "/")
            return self._exchange(request, path, content)

    def close(self) -> None:
        self._hang_up()
        if self._name:
            # If this fails, the pod ends by itself and the next flow removes it.
            with suppress(PretrainError):
                self._remove_own()
                self._sweep()

    def _exchange(self, request: str, path: str, content: bytes = b"") -> RawResult:
        session = self._session = self._session or self._open()
        token = uuid.uuid4().hex.encode()
        line = path.replace("\\", "\\\\").replace("\n", "\\n").encode(errors="surrogateescape")
        message = b"%s %s\n%s\n%s" % (token, request.encode(), line, content)
        try:
            for start in range(0, len(message), _FRAME_BYTES):
                session.send_binary(_STDIN + message[start : start + _FRAME_BYTES])
            output, ending, _ = _receive(session, token).split(token)
        except BaseException as error:
            self._hang_up()  # After Ctrl-C too: half an answer may be on its way.
            if isinstance(error, websocket.WebSocketException | OSError):
                raise Unreachable(f"The connection to pod {self._name} broke: {error}.") from error
            raise
        code, _, errors = ending.decode(errors="replace").partition(" ")
        return RawResult(output, int(code), errors)

    def _hang_up(self) -> None:
        session, self._session = self._session, None
        if session:
            session.shutdown()

    def _open(self) -> websocket.WebSocket:
        pod = self._look() if self._name else None
        if pod is None or pod.ended or pod.deleted or (pod.phase == "Running" and not pod.condition("Ready")):
            self._create()
        try:
            self._await_start()
            return self._api.execute(self._name, CONTAINER, ["sh", "-c", script("files.sh")])
        except (Mistake, KeyboardInterrupt):
            self.close()
            raise

    def _look(self) -> Pod | None:
        return next((Pod(pod) for pod in self._api.find("pods", f"{ID_LABEL}={self._name}")), None)

    def _create(self) -> None:
        if self._name:
            self._remove_own()
        self._sweep()
        self._name = f"pf-files-{uuid.uuid4().hex[:10]}"
        manifest = helper_pod(self._settings, self._name)
        if reference := self._settings.ngc_key:
            key = resolve_secret(reference).get_secret_value()
            self._api.create(pull_secret(self._name, manifest["metadata"]["labels"], key))
        try:
            self._api.create(manifest)
        except Refused as error:
            self.close()
            if "exceeded quota" in str(error) and not is_lasting_refusal(str(error)):
                raise Unreachable(str(error)) from error
            raise

    def _await_start(self) -> None:
        waiting, began, told = PendingPods(self._settings, self._api), time.monotonic(), False
        while (pod := self._look()) and pod.phase == "Pending":
            status, waited = waiting.of_pod(pod), time.monotonic() - began
            if status.state is State.CANNOT_START:
                raise Mistake(
                    f"The pod that reads the volume can never start: {status.reason}", Cause.CANNOT_START
                )
            if waited > _START_SECONDS:
                raise Unreachable(f"The pod that reads the volume hasn't started: {status.reason}.")
            if waited > _QUIET_SECONDS and not told:
                told = True
                logging.getLogger(__name__).warning("Waiting for pod %s: %s", pod.name, status.reason)
            time.sleep(min(2.0, 0.1 + waited / 20))
        if pod and 0 < pod.terminated.get("exitCode", 0) <= 128:
            raise Mistake(f"The pod that reads the volume can't run `sh`: {pod.terminated.get('message')}")
        if pod is None or pod.ended:
            raise Unreachable(f"Pod {self._name}, which reads the volume, ended as it started.")

    def _remove_own(self) -> None:
        self._remove(self._name)
        self._name = ""

    def _sweep(self) -> None:
        """Remove the helpers of flows that died, once they have ended by themselves."""
        for pod in map(Pod, self._api.find("pods", _HELPER_LABEL)):
            if pod.ended:
                self._remove(pod.name)

    def _remove(self, name: str) -> None:
        self._api.delete_if_allowed("secrets", f"{ID_LABEL}={name}")
        self._api.delete("pods", f"{ID_LABEL}={name}", at_once=True)


def helper_pod(settings: KubernetesFields, name: str) -> Object:
    image = settings.container.model_copy(update=given(image=settings.helper_image))
    container = {
        "command": ["sh", "-c", literal(script("helper.sh"))],
        "env": [{"name": "NVIDIA_VISIBLE_DEVICES", "value": "void"}],
    }
    spec = pod_spec(settings, name, image, container)
    # It asks for no cores, since a job that wants all of a node's would wait for it for ever.
    spec |= given(nodeSelector=settings.node_selector, terminationGracePeriodSeconds=1)
    labels = own_labels(settings, name) | {_HELPER_LABEL: "true"}
    metadata = given(name=name, labels=labels, annotations=NO_SIDECAR | settings.annotations)
    return {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}


def _receive(session: websocket.WebSocket, token: bytes) -> bytes:
    """Read the helper's output up to the token's second appearance."""
    received = bytearray()
    while not (received.endswith(token) and received.count(token) == 2):
        kind, data = session.recv_data()
        if kind == websocket.ABNF.OPCODE_CLOSE:
            raise ConnectionError("it was closed")
        if data[:1] == _STDOUT:
            received += data[1:]
    return bytes(received)


class PodFiles(ShellFiles):
    """The volume's files, as the helper pod reads and writes them."""

    def __init__(self, settings: KubernetesFields, helper: Helper) -> None:
        super().__init__(lambda script: helper.ask(f"script {len(script)}", "/", script), settings.workdir)
        self._settings, self._helper = settings, helper

    def read(self, path: str, offset: int = 0, limit: int | None = None) -> bytes | None:
        request = f"read {offset} {EVERYTHING if limit is None else limit}"
        answer = self._helper.ask(request, require_absolute(path))
        raise_if_failed("read", path, answer, ABSENT)
        return None if answer.code else answer.output

    def write(self, path: str, content: bytes, private: bool = False) -> None:
        request = f"write {len(content)} {int(private)}"
        raise_if_failed("write", path, self._helper.ask(request, self._on_volume(path), content))

    def write_many(self, contents: Mapping[str, bytes]) -> None:
        super().write_many({self._on_volume(path): content for path, content in contents.items()})

    def create(self, path: str, content: bytes) -> bool:
        # Asked twice, it would find its own file and report a rival.
        answer = self._helper.ask(
            f"create {len(content)} 0", self._on_volume(path), content, repeatable=False
        )
        if answer.errors.startswith("ln:") and answer.errors.endswith("File exists"):
            return False
        raise_if_no_hard_links(path, answer)
        raise_if_failed("write", path, answer)
        return True

    def _on_volume(self, path: str) -> str:
        if self._settings.volume_of(require_absolute(path)) is None:
            raise Mistake(f"Can't write {path}: it is on none of the cluster's `volumes`.")
        return path
