"""A real kube-apiserver and etcd on loopback. There is no kubelet, so tests write pod status."""

import asyncio
import json
import secrets
import ssl
import subprocess

import httpx
import trustme

from tests.support.basics import ROOT, free_port, program, until
from tests.support.cluster import Process

MANIFESTS = ROOT / "deploy" / "kubernetes.yaml"
MERGE = {"content-type": "application/merge-patch+json"}


class ApiServer:
    def __init__(self, folder):
        self.folder = folder
        self.port, self._etcd_url = free_port(), f"http://127.0.0.1:{free_port()}"
        self.url = f"https://127.0.0.1:{self.port}"
        self.ca, self._token = folder / "ca.crt", secrets.token_hex(16)
        authority = trustme.CA()
        authority.cert_pem.write_to_path(self.ca)
        certificate = authority.issue_cert("127.0.0.1")
        certificate.cert_chain_pems[0].write_to_path(folder / "server.crt")
        certificate.private_key_pem.write_to_path(folder / "server.key")
        (folder / "tokens.csv").write_text(f"{self._token},admin,admin,system:masters\n")
        self._admin = write_kubeconfig(folder / "admin", self.url, self.ca, token=self._token)
        self.http = httpx.AsyncClient(
            base_url=self.url,
            headers={"authorization": f"Bearer {self._token}"},
            verify=ssl.create_default_context(cafile=self.ca),
            trust_env=False,
            timeout=30,
        )
        self._etcd = self._server = None

    async def aclose(self):
        await self.http.aclose()
        for process in filter(None, (self._server, self._etcd)):
            process.kill_group()

    async def start(self):
        if self._server and self._server.poll() is None:
            return
        peer = f"http://127.0.0.1:{free_port()}"
        self._etcd = self._etcd or self._spawn(
            "etcd",
            f"--data-dir=etcd --listen-client-urls={self._etcd_url}"
            f" --advertise-client-urls={self._etcd_url} --listen-peer-urls={peer}"
            f" --initial-advertise-peer-urls={peer} --initial-cluster=default={peer}",
        )
        self._server = self._spawn(
            "kube-apiserver",
            f"--etcd-servers={self._etcd_url} --secure-port={self.port} --bind-address=127.0.0.1"
            " --advertise-address=127.0.0.1 --endpoint-reconciler-type=none --cert-dir=."
            " --tls-cert-file=server.crt --tls-private-key-file=server.key"
            " --token-auth-file=tokens.csv --authorization-mode=RBAC"
            " --service-account-key-file=server.key --service-account-signing-key-file=server.key"
            f" --service-account-issuer={self.url} --service-cluster-ip-range=10.96.0.0/16"
            " --disable-admission-plugins=ServiceAccount",
        )

        async def is_ready():
            assert self._server.poll() is None, self._server.log[-3000:]
            await asyncio.sleep(0.1)
            try:
                return (await self.http.get("/readyz")).is_success
            except httpx.TransportError:
                return False

        await until(is_ready, 100)

    def kill(self):
        self._server.kill_group()

    async def call(self, method, path, body=None, **options):
        response = await self.http.request(method, path, json=body, **options)
        assert response.is_success, response.text
        return response.json()

    async def kubectl(self, *arguments):
        options = ["--kubeconfig", self._admin, "--cache-dir", self.folder / "cache"]
        return await self._run("kubectl", *options, *arguments)

    async def erase(self, key):
        """Deletes an object behind the server's back, as another server of the cluster would."""
        done = await self._run("etcdctl", "--endpoints", self._etcd_url, "del", f"/registry/{key}")
        assert done.stdout.strip() == "1", done

    async def _run(self, name, *arguments):
        command = [program(name, "kubernetes"), *arguments]
        return await asyncio.to_thread(subprocess.run, command, capture_output=True, text=True)

    def _spawn(self, name, flags):
        command = [program(name, "kubernetes"), *flags.split()]
        return Process(command, self.folder / f"{name}.log", cwd=self.folder)


def write_kubeconfig(path, server, ca, namespace=None, **user):
    cluster = {"server": server, "certificate-authority": str(ca)}
    context = {"cluster": "c", "user": "u"} | ({"namespace": namespace} if namespace else {})
    config = {
        "apiVersion": "v1",
        "kind": "Config",
        "current-context": "x",
        "clusters": [{"name": "c", "cluster": cluster}],
        "users": [{"name": "u", "user": user}],
        "contexts": [{"name": "x", "context": context}],
    }
    path.write_text(json.dumps(config))
    return path


class Namespace:
    """A namespace with the shipped manifests, and the credentials of their service account."""

    def __init__(self, api, folder):
        self.api, self.folder = api, folder
        self.name = f"test-{secrets.token_hex(4)}"
        self.path = f"/api/v1/namespaces/{self.name}"
        self.token_file = folder / "token"
        self.kubeconfig = self.kubeconfig_for(api.port)

    async def create(self):
        await self.api.call("POST", "/api/v1/namespaces", {"metadata": {"name": self.name}})
        applied = await self.api.kubectl("apply", "-n", self.name, "-f", MANIFESTS)
        assert applied.returncode == 0, applied.stderr
        account = {"authorization": f"Bearer {await self.issue_token()}"}

        async def is_bound():
            return (await self.api.http.get(f"{self.path}/pods", headers=account)).is_success

        await until(is_bound)
        return self

    def kubeconfig_for(self, port):
        path, server = self.folder / f"kubeconfig-{port}", f"https://127.0.0.1:{port}"
        return write_kubeconfig(
            path, server, self.api.ca, self.name, tokenFile=str(self.token_file)
        )

    async def issue_token(self):
        path = f"{self.path}/serviceaccounts/pd-proxy/token"
        token = (await self.api.call("POST", path, {"spec": {}}))["status"]["token"]
        self.token_file.write_text(token)
        return token

    async def allow(self, *verbs):
        rules = [{"apiGroups": [""], "resources": ["pods"], "verbs": verbs}]
        path = f"/apis/rbac.authorization.k8s.io/v1/namespaces/{self.name}/roles/pd-proxy"
        await self.api.call("PATCH", path, {"rules": rules}, headers=MERGE)

    async def schedule(self, name, role, engine, labels=None, containers=None):
        """A pod with no IP yet. It has a node, so a deletion leaves it Terminating."""
        port = {"name": f"{role}-port", "containerPort": engine.port}
        containers = containers or [{"name": f"{role}-engine", "ports": [port]}]
        pod = {
            "metadata": {"name": name, "labels": {"app": role} | (labels or {})},
            "spec": {"nodeName": "node", "containers": [c | {"image": "x"} for c in containers]},
        }
        await self.api.call("POST", f"{self.path}/pods", pod)

    async def run(self, name, role, engine, **options):
        await self.schedule(name, role, engine, **options)
        await self.set_ready(name, True)

    async def set_ready(self, name, is_ready):
        ready = {"type": "Ready", "status": str(is_ready)}
        status = {"phase": "Running", "podIP": "127.0.0.1", "conditions": [ready]}
        await self.patch(f"{name}/status", {"status": status})

    async def patch(self, name, change):
        await self.api.call("PATCH", f"{self.path}/pods/{name}", change, headers=MERGE)

    async def terminate(self, name):
        await self.api.call("DELETE", f"{self.path}/pods/{name}")

    async def delete(self, name):
        await self.api.call("DELETE", f"{self.path}/pods/{name}?gracePeriodSeconds=0")


class Wire:
    """The network between one replica and the API server."""

    def __init__(self, target_port):
        self.port, self._target = free_port(), target_port
        self._flowing = {}  # each open connection's writer -> whether its bytes pass
        self._accepts_silently = False

    async def __aenter__(self):
        self._server = await asyncio.start_server(self._relay, "127.0.0.1", self.port)
        return self

    async def __aexit__(self, *_):
        self._server.close()
        for writer in list(self._flowing):
            writer.transport.abort()
        await until(lambda: not self._flowing)

    def silence(self, new_ones_too=False):
        """Connections stay open and carry nothing, as behind a NAT that has forgotten them."""
        self._accepts_silently = new_ones_too
        for flowing in self._flowing.values():
            flowing.clear()

    def resume(self):
        self._accepts_silently = False
        for flowing in self._flowing.values():
            flowing.set()

    async def _relay(self, reader, writer):
        async def copy(source, sink):
            while data := await source.read(65536):
                await flowing.wait()
                sink.write(data)

        flowing = self._flowing[writer] = asyncio.Event()
        if not self._accepts_silently:
            flowing.set()
        far_reader, far_writer = await asyncio.open_connection("127.0.0.1", self._target)
        work = (copy(reader, far_writer), copy(far_reader, writer), writer.wait_closed())
        tasks = list(map(asyncio.ensure_future, work))
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        writer.close()
        far_writer.close()
        del self._flowing[writer]
