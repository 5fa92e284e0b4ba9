"""Jobs on a cluster that starts with zero nodes, under Ray's autoscaler. The tests run in order."""

import http.client
import http.server
import threading
import time

import pytest
import requests
import torch
from cluster_support import Cluster, Rehearsal
from support import TINY_RECIPE

pytestmark = pytest.mark.slow
NODE_TYPES = {  # the GPU is only a label
    "cpu": {"resources": {"CPU": 1}, "max_workers": 2},
    "gpu": {"resources": {"CPU": 1, "GPU": 1}, "max_workers": 1},
}


class S3ProxyHandler(http.server.BaseHTTPRequestHandler):
    """Forwards requests to the S3 server, and answers with 503 until `server.outage_end`."""

    protocol_version = "HTTP/1.1"

    def forward_request(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if time.monotonic() < self.server.outage_end:
            self.server.rejected_count += 1
            data = b"<Error><Code>SlowDown</Code></Error>"
            status, headers = 503, [("Content-Length", len(data))]
        else:
            connection = http.client.HTTPConnection("127.0.0.1", self.server.s3_port)
            del self.headers["Expect"]
            connection.request(self.command, self.path, body, dict(self.headers))
            response = connection.getresponse()
            status, headers, data = response.status, response.getheaders(), response.read()
            connection.close()
        self.send_response_only(status)
        for name, value in headers:
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else data)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = forward_request


class S3Proxy(http.server.ThreadingHTTPServer):
    request_queue_size, outage_end, rejected_count = 128, 0, 0


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with (
        Rehearsal(tmp_path_factory.mktemp("autoscaling"), NODE_TYPES) as services,
        S3Proxy(("127.0.0.1", 0), S3ProxyHandler) as proxy,
    ):
        proxy.s3_port = services.ports["s3"]
        threading.Thread(target=proxy.serve_forever, daemon=True).start()
        services.callback(proxy.shutdown)
        services.env["AWS_ENDPOINT_URL"] = f"http://127.0.0.1:{proxy.server_port}"
        cluster = Cluster(services.up(), TINY_RECIPE)
        cluster.proxy = proxy
        cluster.upload_scenes(range(30))
        yield cluster


def count_resources(cluster, resource):
    response = requests.get(
        f"{cluster.env['RAY_ADDRESS']}/api/v0/nodes",
        headers={"Authorization": f"Bearer {cluster.env['RAY_AUTH_TOKEN']}"},
    )
    nodes = response.json()["data"]["result"]["result"]
    return sum(n["resources_total"].get(resource, 0) for n in nodes if n["state"] == "ALIVE")


def test_the_first_stage_starts_a_node_and_the_flag_selects_the_cluster(cluster, monkeypatch):
    assert count_resources(cluster, "CPU") == 0
    address = cluster.env["RAY_ADDRESS"]
    with monkeypatch.context() as patch:
        for name in ("RAY_ADDRESS", "RAY_API_SERVER_ADDRESS"):  # a server that is not Ray
            patch.setitem(cluster.env, name, cluster.env["MLFLOW_TRACKING_URI"])
        output = cluster.run_command("shard", "--cluster.address", address)
    assert "waiting for the cluster to provide 1 CPU (it has 0)" in output
    assert count_resources(cluster, "CPU") > 0


def test_a_workflow_gets_its_workers_and_survives_503s_during_training(cluster):
    submitter = cluster.start_command("run", "--train.workers", 2, "--train.gpu", "false")
    cluster.wait_for_step(10)
    cluster.proxy.outage_end = time.monotonic() + 15
    output = cluster.wait_for_exit(submitter)
    assert "train: 2 CPU workers" in output and "a worker failed" not in output
    assert cluster.proxy.rejected_count
    assert cluster.read_latest_record("infer")["outputs"]["colorized"]


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_a_gpu_is_requested_and_one_that_torch_cannot_use_is_an_error(cluster):
    assert count_resources(cluster, "GPU") == 0
    output = cluster.run_command("train", "--train.seed", 1, "--train.gpu", status=1)
    assert "waiting for the cluster to provide 1 GPU (it has 0)" in output
    assert "train.gpu is true, but torch" in output
    assert count_resources(cluster, "GPU") == 1


@pytest.mark.parametrize("flag", ["--evaluate.size=32", "--infer.size=32"])
def test_a_request_beyond_the_largest_cluster_times_out(cluster, flag):
    stage = flag[2:].partition(".")[0]
    flags = flag, f"--{stage}.gpu", f"--{stage}.workers=2", "--cluster.timeout=2"
    output = cluster.run_command(stage, *flags, status=1)
    assert "timed out after 2 s waiting for the cluster to provide 2 GPUs" in output
