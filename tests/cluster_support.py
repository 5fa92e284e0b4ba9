"""Runs ct2 commands against the test cluster of infra/rehearsal.py."""

import json
import os
import re
import runpy
import subprocess

import psutil
from support import ROOT, create_scene, encode_image, wait_until

Rehearsal = runpy.run_path(ROOT / "infra/rehearsal.py")["Rehearsal"]


class Cluster:
    def __init__(self, services, recipe):
        self.services, self.directory, self.s3 = services, services.directory, services.s3()
        self.env = os.environ | services.env
        data = "data: {train: 's3://ct2/photos', val_share: 0.2}\nworkdir: s3://ct2/work\n"
        (self.directory / "tiny.yaml").write_text(recipe + data)

    def start_command(self, *arguments):
        command = ["ct2", arguments[0], "tiny.yaml", *map(str, arguments[1:])]
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        return subprocess.Popen(command, cwd=self.directory, env=self.env, **options)

    def wait_for_exit(self, process, status=0):
        output = process.communicate(timeout=900)[0]
        assert process.returncode == status, output
        assert not any(
            self.env[key] in output for key in ("AWS_SECRET_ACCESS_KEY", "RAY_AUTH_TOKEN")
        )
        return output

    def run_command(self, *arguments, status=0):
        return self.wait_for_exit(self.start_command(*arguments), status)

    def list_keys(self, prefix):
        objects = self.s3.list_objects_v2(Bucket="ct2", Prefix=prefix).get("Contents", [])
        return [item["Key"] for item in objects]

    def read_object(self, key):
        return self.s3.get_object(Bucket="ct2", Key=key)["Body"].read()

    def read_latest_record(self, stage):
        return json.loads(self.read_object(f"work/{stage}/latest.json"))

    def upload_scenes(self, seeds):
        for seed in seeds:
            self.s3.put_object(
                Bucket="ct2", Key=f"photos/{seed}.jpg", Body=encode_image(create_scene(seed))
            )

    def wait_for_step(self, step):
        pattern = re.compile(r"step-(\d+)\.safetensors")
        wait_until(
            lambda: any(
                int(n) >= step for n in pattern.findall(str(self.list_keys("work/checkpoints")))
            ),
            400,
        )

    def find_processes(self, node, substring):
        children = psutil.Process(self.services.processes[node].pid).children(recursive=True)
        return [
            p for p in children if p.status() != "zombie" and substring in " ".join(p.cmdline())
        ]

    def kill_driver(self, stage):
        for process in self.find_processes("head", f"ct2 {stage} "):
            process.kill()
