"""Job submission: the server that is contacted, and the advice when it rejects the client."""

import http.server
import os
import threading

import pytest
import ray
from ray._private.utils import check_version_info

from ct2.cluster.launch import connect_ray
from ct2.errors import CT2Error


class UnauthorizedHandler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.paths.append(self.path)
        self.send_response_only(401)
        self.end_headers()


@pytest.fixture
def server():
    with http.server.HTTPServer(("127.0.0.1", 0), UnauthorizedHandler) as server:
        server.paths = []
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize("variable", ["RAY_ADDRESS", "RAY_API_SERVER_ADDRESS"])
def test_the_flag_overrides_the_address_in_the_environment(server, run_cli, monkeypatch, variable):
    base = f"http://127.0.0.1:{server.server_port}"
    monkeypatch.setenv(variable, f"{base}/variable")
    output = run_cli("shard", "quickstart", "--cluster.address", f"{base}/flag", status=1)
    assert server.paths == ["/flag/api/version"]
    assert os.environ[variable] == f"{base}/variable"
    assert "RAY_AUTH_TOKEN" in output and "RAY_AUTH_MODE=disabled" in output


def test_a_driver_with_another_ray_version_gets_both_versions(monkeypatch):
    def join_older_cluster(*_, **__):
        check_version_info({"ray_version": "2.0.0", "python_version": "3.14.0"}, "the driver")

    monkeypatch.setattr(ray, "is_initialized", lambda: False)
    monkeypatch.setattr(ray, "shutdown", lambda: None)
    monkeypatch.setattr(ray, "init", join_older_cluster)
    expected = rf"(?s)Ray: 2\.0\.0.*Ray: {ray.__version__}.*needs the same Ray and Python"
    with pytest.raises(CT2Error, match=expected), connect_ray("127.0.0.1:9"):
        pass
