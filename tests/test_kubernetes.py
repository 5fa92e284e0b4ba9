"""The manifests, on a real Kubernetes API server on loopback. No pod runs.

Requires etcd, kube-apiserver and kubectl on PATH, and KubeRay's CRD files in $CT2_KUBERAY_CRDS.
"""

import contextlib
import os
import secrets
import shutil
import socket
import subprocess

import pytest
import yaml
from support import ROOT, wait_until
from test_infra import iter_mappings

CRD_DIRECTORY = os.environ.get("CT2_KUBERAY_CRDS")
pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(
        not CRD_DIRECTORY or not all(map(shutil.which, ("etcd", "kube-apiserver", "kubectl"))),
        reason="needs etcd, kube-apiserver, kubectl and CT2_KUBERAY_CRDS",
    ),
]
PATHS = {*ROOT.glob("infra/kubernetes/*.yaml"), *ROOT.glob("jobs/*job.yaml")}
NAMESPACE_PATH = ROOT / "infra/kubernetes/namespace.yaml"  # the fixture creates it


def find_free_ports(count):
    with contextlib.ExitStack() as stack:
        servers = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)
        ]
        return [server.getsockname()[1] for server in servers]


@pytest.fixture(scope="module")
def run_kubectl(tmp_path_factory):
    directory, token = tmp_path_factory.mktemp("kubernetes"), secrets.token_hex(16)
    etcd_port, peer_port, port = find_free_ports(3)
    etcd, peer = f"http://127.0.0.1:{etcd_port}", f"http://127.0.0.1:{peer_port}"
    (directory / "tokens.csv").write_text(f"{token},admin,admin,system:masters\n")
    subprocess.run(["openssl", "genrsa", "-out", directory / "key.pem"], check=True)
    commands = (
        f"etcd --listen-client-urls {etcd} --advertise-client-urls {etcd} --listen-peer-urls {peer}",
        f"kube-apiserver --etcd-servers {etcd} --bind-address 127.0.0.1 --secure-port {port} "
        "--advertise-address 127.0.0.1 --endpoint-reconciler-type none --cert-dir . "
        "--token-auth-file tokens.csv --authorization-mode RBAC --service-account-issuer test "
        "--service-account-key-file key.pem --service-account-signing-key-file key.pem "
        "--service-cluster-ip-range 10.0.0.0/24",
    )
    client = (
        f"kubectl --kubeconfig /dev/null --cache-dir cache --server https://127.0.0.1:{port} "
        f"--certificate-authority apiserver.crt --token {token}"
    )

    def run_command(*arguments, document=None):
        options = {"cwd": directory, "capture_output": True, "text": True}
        text = yaml.safe_dump(document)
        return subprocess.run([*client.split(), *arguments], input=text, **options)

    with contextlib.ExitStack() as stack:
        for command in commands:
            process = stack.enter_context(subprocess.Popen(command.split(), cwd=directory))
            stack.callback(process.kill)
        wait_until(lambda: not run_command("get", "--raw", "/readyz").returncode)
        run_command("create", "-f", os.path.abspath(CRD_DIRECTORY)).check_returncode()
        wait_until(lambda: not run_command("get", "rayclusters,rayjobs").returncode)
        run_command("create", "-f", NAMESPACE_PATH, "--validate=strict").check_returncode()
        yield run_command


@pytest.mark.parametrize("path", sorted(PATHS - {NAMESPACE_PATH}), ids=lambda path: path.name)
def test_the_server_accepts_the_manifest_and_its_pod_templates(run_kubectl, path):
    for document in yaml.safe_load_all(path.read_text()):
        documents = [document]
        if document["apiVersion"] == "ray.io/v1":  # a CRD checks only the types of a pod's fields
            base = {"apiVersion": "v1", "kind": "PodTemplate", "metadata": {"generateName": "pod-"}}
            specs = [node for node in iter_mappings(document) if "containers" in node]
            documents += [base | {"template": {"spec": spec}} for spec in specs]
        for each in documents:
            result = run_kubectl("create", "--validate=strict", "-f", "-", document=each)
            assert (result.returncode, result.stderr) == (0, "")


def test_the_server_rejects_a_misspelled_field(run_kubectl):
    document = yaml.safe_load((ROOT / "jobs/rayjob.yaml").read_text())
    document["spec"]["submitterTemplate"] = document["spec"].pop("submitterPodTemplate")
    result = run_kubectl("create", "--validate=strict", "-f", "-", document=document)
    assert "unknown field" in result.stderr
