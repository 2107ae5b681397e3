"""The Kubernetes API as plain JSON, with its failures sorted into `Unreachable` and `Mistake`.

The official client reads the kubeconfig and renews its tokens. Its typed calls aren't used: they
refuse fields that are newer than the client, and their signatures change between its versions.
"""

import json
import os
import ssl
import threading
import time
from collections.abc import Sequence
from email.utils import parsedate_to_datetime
from pathlib import Path
from urllib.parse import urlencode

import urllib3
import websocket
import yaml
from kubernetes import client, config
from kubernetes.client.rest import RESTClientObject
from kubernetes.stream.ws_client import websocket_proxycare

from blocks.cluster import Unreachable
from blocks.kubernetes import compute_domains
from blocks.kubernetes.fields import KubernetesFields
from blocks.kubernetes.pod_spec import Object
from blocks.kubernetes.workloads import KINDS
from jobs.contract.errors import Mistake
from jobs.contract.failures import Cause

ROLE_FILE = Path(__file__).parents[2] / "data/kubernetes/role.yaml"
_RBAC = "rbac.authorization.k8s.io/v1"
_VERSIONS = {
    **{resource: kind.api_version for kind in KINDS.values() for resource in (kind.resource, *kind.helpers)},
    "selfsubjectaccessreviews": "authorization.k8s.io/v1",
    compute_domains.RESOURCE: compute_domains.API_VERSION,
    **dict.fromkeys(("deployments", "daemonsets"), "apps/v1"),
    **dict.fromkeys(("roles", "rolebindings", "clusterroles", "clusterrolebindings"), _RBAC),
    "nicclusterpolicies": "mellanox.com/v1alpha1",
}
CLUSTER_WIDE = (
    *("nodes", "namespaces", "selfsubjectaccessreviews"),
    *("clusterroles", "clusterrolebindings", "nicclusterpolicies"),
)
_OWN_NAMESPACE = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")
_CONNECT_SECONDS = 15
_ANSWER_SECONDS = 70


class Refused(Mistake):
    """The server understood, and said no."""

    def __init__(self, message: str, status: int) -> None:
        super().__init__(message, Cause.FORBIDDEN if status == 403 else Cause.REFUSED)
        self.status = status


def resource_of(manifest: Object) -> str:
    return f"{manifest['kind'].lower()}s".replace("policys", "policies")


class Api:
    def __init__(self, settings: KubernetesFields) -> None:
        self._settings = settings
        self._clock_offset = 0.0
        self._renewing = threading.Lock()
        self._has_logged_in = False
        self._log_in()

    def now(self) -> float:
        """The time on the server's clock, which is the one that stamps its objects."""
        return time.time() + self._clock_offset

    @property
    def server(self) -> str:
        return str(self._login.host)

    def require_everywhere(self, resource: str) -> None:
        """Raises `Refused` unless these may be listed in every namespace."""
        self.call("GET", self._path(resource, anywhere=True), fieldSelector="metadata.name=pretrain-flows")

    def get(self, resource: str, name: str) -> Object | None:
        return self.unless(404, "GET", f"{self._path(resource)}/{name}")

    def find(self, resource: str, labels: str = "", fields: str = "", anywhere: bool = False) -> list[Object]:
        path = self._path(resource, anywhere)
        return list(self.call("GET", path, labelSelector=labels, fieldSelector=fields)["items"])

    def create(self, manifest: Object, dry: bool = False) -> Object | None:
        """None if the name is taken."""
        options = {"fieldValidation": "Strict", "dryRun": "All" if dry else ""}
        return self.unless(409, "POST", self._path(resource_of(manifest)), manifest, **options)

    def patch(self, resource: str, name: str, changes: Object) -> None:
        self.call("PATCH", f"{self._path(resource)}/{name}", changes)

    def delete(self, resource: str, labels: str, at_once: bool = False) -> bool:
        """Whether there was anything to delete."""
        # Left to its default, deleting a Job would orphan its pods.
        options = {"propagationPolicy": "Background", "gracePeriodSeconds": "0" if at_once else ""}
        deleted = self.unless(404, "DELETE", self._path(resource), None, labelSelector=labels, **options)
        return bool(deleted and deleted.get("items"))

    def delete_if_allowed(self, resource: str, labels: str) -> None:
        """Delete objects that a run may never have made. It then needs no permission that it doesn't use."""
        try:
            self.delete(resource, labels)
        except Refused as error:
            if error.status != 403:
                raise

    def call(self, method: str, path: str, body: Object | None = None, **query: str) -> Object:
        url = f"{path}?{urlencode({key: value for key, value in query.items() if value})}"
        response = self._send(method, url, body)
        if self._is_about_the_login(response.status):
            self._log_in_again()
            response = self._send(method, url, body)
        if date := response.headers.get("Date"):
            self._clock_offset = parsedate_to_datetime(date).timestamp() - time.time()
        if response.status >= 300:
            raise self._failure(response.status, response.data)
        # Anyone may ask for the version.
        self._has_logged_in |= path != "/version"
        try:
            return dict(json.loads(response.data))
        except ValueError as error:
            raise self._unreachable("its answer isn't JSON") from error

    def execute(self, pod: str, container: str, command: Sequence[str]) -> websocket.WebSocket:
        """Start a command in a pod. The first byte of each message is the number of its stream."""
        query = {
            "container": container,
            "command": command,
            "stdin": "true",
            "stdout": "true",
            "stderr": "true",
        }
        login = self._login
        url = f"ws{login.host.removeprefix('http')}{self._path('pods')}/{pod}/exec?{urlencode(query, True)}"
        tls = {
            "cert_reqs": ssl.CERT_REQUIRED if login.verify_ssl else ssl.CERT_NONE,
            "ca_certs": login.ssl_ca_cert,
            "certfile": login.cert_file,
            "keyfile": login.key_file,
            "server_hostname": login.tls_server_name,
        }
        try:
            return websocket.create_connection(
                url,
                timeout=_ANSWER_SECONDS,
                header=self._credentials(),
                subprotocols=["v4.channel.k8s.io"],
                sslopt={key: value for key, value in tls.items() if value is not None},
                **(websocket_proxycare({}, login, url, None) if login.proxy else {}),
            )
        except websocket.WebSocketBadStatusException as error:
            if self._is_about_the_login(error.status_code):
                self._log_in_again()
            elif error.status_code == 403:
                raise self._failure(403, error.resp_body or b"pods/exec is forbidden") from error
            raise self._unreachable(f"it answered {error.status_code} for pod {pod}") from error
        except (websocket.WebSocketException, OSError) as error:
            raise self._unreachable(str(error)) from error

    def close(self) -> None:
        self._pool.clear()

    def _log_in(self) -> None:
        # Filled in first: another thread would send its request to a blank configuration's default host.
        login = client.Configuration()
        with self._renewing:
            self.namespace = _load_login(self._settings, login)
            self._login, self._pool = login, RESTClientObject(login).pool_manager

    def _log_in_again(self) -> None:
        """The kubeconfig may have been given a new token since it was read, or its plugin may work again."""
        try:
            self._log_in()
        except Mistake as error:
            raise self._unreachable(str(error)) if self._has_logged_in else error from None

    def _is_about_the_login(self, status: int) -> bool:
        # The client only logs a credential plugin's failure, and goes on with no token.
        return status == 401 or (status == 403 and self._is_anonymous())

    def _is_anonymous(self) -> bool:
        login = self._login
        return not (login.cert_file or any(login.api_key.values()))

    def _credentials(self) -> dict[str, str]:
        # This renews a token that has expired, which may run the kubeconfig's plugin.
        with self._renewing:
            return {entry["key"]: entry["value"] for entry in self._login.auth_settings().values()}

    def _path(self, resource: str, anywhere: bool = False) -> str:
        root = f"/apis/{_VERSIONS[resource]}" if resource in _VERSIONS else "/api/v1"
        scope = "" if anywhere or resource in CLUSTER_WIDE else f"/namespaces/{self.namespace}"
        return f"{root}{scope}/{resource}"

    def unless(
        self, status: int, method: str, path: str, body: Object | None = None, **query: str
    ) -> Object | None:
        try:
            return self.call(method, path, body, **query)
        except Refused as error:
            if error.status != status:
                raise
            return None

    def _send(self, method: str, url: str, body: Object | None) -> urllib3.BaseHTTPResponse:
        form = "application/merge-patch+json" if method == "PATCH" else "application/json"
        try:
            return self._pool.request(
                method,
                self._login.host.rstrip("/") + url,
                body=None if body is None else json.dumps(body).encode(),
                headers={"Content-Type": form, "Accept-Encoding": "gzip", **self._credentials()},
                timeout=urllib3.Timeout(connect=_CONNECT_SECONDS, read=_ANSWER_SECONDS),
                retries=False,
            )
        except (urllib3.exceptions.HTTPError, OSError) as error:
            if "CERTIFICATE_VERIFY_FAILED" in str(error):
                raise Mistake(
                    f"The kubeconfig doesn't trust the certificate of {self._login.host}: {error}"
                ) from error
            raise self._unreachable(str(error.__cause__ or error)) from error

    def _unreachable(self, why: str) -> Unreachable:
        return Unreachable(f"Can't reach Kubernetes at {self._login.host}: {why.rstrip('.')}.")

    def _failure(self, status: int, body: bytes) -> Exception:
        try:
            said = str(json.loads(body)["message"]).rstrip(".")
        except (ValueError, KeyError, TypeError):
            said = body.decode(errors="replace").strip()[:300]
        # A conflict over a quota's counter isn't a name that is taken.
        if status >= 500 or status in (408, 429) or (status == 409 and "already exists" not in said):
            return self._unreachable(f"it answered {status}: {said}")
        if status == 401 or (self._is_about_the_login(status) and "system:anonymous" in said):
            return self._login_failure()
        advice = f"\nAsk for the permissions in {ROLE_FILE}." if status == 403 and " cannot " in said else ""
        return Refused(f"Kubernetes refused: {said}.{advice}", status)

    def _login_failure(self) -> Exception:
        what = (
            "The kubeconfig gave no credentials: its credential plugin may have failed. "
            "`kubectl get pods` shows why."
            if self._is_anonymous()
            else f"{self._login.host} refused the kubeconfig's credentials. Log in again."
        )
        return Unreachable(what) if self._has_logged_in else Refused(what, 401)


def _load_login(settings: KubernetesFields, login: client.Configuration) -> str:
    """Fill in `login`, and return the namespace to work in."""
    path = settings.kubeconfig or os.environ.get("KUBECONFIG") or "~/.kube/config"
    exists = any(Path(part).expanduser().is_file() for part in path.split(os.pathsep))
    in_pod = "KUBERNETES_SERVICE_HOST" in os.environ and not settings.kubeconfig
    if not exists and not in_pod:
        raise Mistake(f"There is no kubeconfig at {path}. Set `kubeconfig` in the cluster file.")
    try:
        if not exists:
            config.load_incluster_config(login)
            return settings.namespace or _OWN_NAMESPACE.read_text().strip()
        config.load_kube_config(path, settings.context or None, login, persist_config=False)
        return settings.namespace or _namespace_of(path, settings.context)
    except (config.ConfigException, yaml.YAMLError, OSError, ValueError, TypeError, AttributeError) as error:
        source = f"the kubeconfig {path}" if exists else "this pod's service account"
        raise Mistake(f"Can't use {source}: {error}") from error


def _namespace_of(path: str, context: str) -> str:
    merged = config.kube_config.KubeConfigMerger(path).config
    chosen = config.kube_config.KubeConfigLoader(merged, context or None).current_context
    return str(chosen["context"].get("namespace") or "default")
