"""Embedded Ray in a subprocess: its socket addresses, and its processes after exit."""

import contextlib
import ipaddress
import os
import signal
import subprocess

import psutil
from support import TINY_RECIPE, wait_until, write_scenes


def test_embedded_ray_stays_on_loopback_and_exits_on_sigint(tmp_path):
    write_scenes(tmp_path / "photos", range(20))
    (tmp_path / "tiny.yaml").write_text(TINY_RECIPE)
    flags = "--data.train photos --data.val_share 0.3 --train.steps 99999 --train.workers 2"
    process = subprocess.Popen(
        ["ct2", "run", "tiny.yaml", *flags.split()],
        cwd=tmp_path,
        env={
            key: value for key, value in os.environ.items() if not key.startswith(("RAY_", "GLOO_"))
        },
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    try:
        wait_until(lambda: list(tmp_path.glob("runs/tiny/checkpoints/*/step-*")) or process.poll())
        children, addresses = psutil.Process(process.pid).children(recursive=True), set()
        for inspected in (psutil.Process(process.pid), *children):
            with contextlib.suppress(psutil.NoSuchProcess):
                for socket in inspected.net_connections():
                    addresses |= {address.ip for address in (socket.laddr, socket.raddr) if address}
    finally:
        process.send_signal(signal.SIGINT)
    assert "the same command resumes" in process.communicate(timeout=60)[1]
    assert process.returncode == 130
    assert addresses
    assert all(ipaddress.ip_address(ip.removeprefix("::ffff:")).is_loopback for ip in addresses)
    assert not [p for p in children if p.is_running() and p.status() != psutil.STATUS_ZOMBIE]
