"""The files in deploy/: they fit their schemas and each other, and name only what Hilt has."""

import json
import re
import subprocess
import sys
import urllib.request
from pathlib import Path

import jsonschema
import pytest
import yaml
from conftest import BINARY, ROOT, TINY, serving

MANIFESTS = sorted((ROOT / "deploy/kubernetes").glob("*.yaml"))
OBJECTS = {document["kind"]: document for file in MANIFESTS for document in yaml.safe_load_all(file.read_text())}
POD = OBJECTS["Deployment"]["spec"]["template"]
[CONTAINER] = POD["spec"]["containers"]
CONFIG = OBJECTS["ConfigMap"]["data"]["config.yaml"]
DOCKERFILE = (ROOT / "deploy/Dockerfile").read_text()


def record(optional=None, **required):
    properties = {**required, **(optional or {})}
    return {"type": "object", "properties": properties, "required": list(required), "additionalProperties": False}


# No package has the InferencePool's CRD, so this restates the rules for a v1 spec that refers to a Service.
PORT = record(number={"type": "integer", "minimum": 1, "maximum": 65535})
LABELS = {"type": "object", "additionalProperties": {"type": "string"}, "minProperties": 1, "maxProperties": 64}
POOL_SPEC = record(
    selector=record(matchLabels=LABELS),
    targetPorts={"type": "array", "items": PORT, "minItems": 1, "maxItems": 8, "uniqueItems": True},
    endpointPickerRef=record({"failureMode": {"enum": ["FailOpen", "FailClose"]}}, name={"type": "string"}, port=PORT),
)


def validate(*files):
    program = Path(sys.executable).with_name("kubernetes-validate")
    return subprocess.run([program, "--strict", *files], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


def test_the_manifests_fit_their_schemas(tmp_path):
    result = validate(*MANIFESTS)
    # A kind that it has no schema for is only a warning.
    [warning] = [line for line in result.stdout.splitlines() if "WARN" in line]
    assert result.returncode == 0 and "InferencePool" in warning, result.stdout
    assert OBJECTS["InferencePool"]["apiVersion"] == "inference.networking.k8s.io/v1"
    jsonschema.validate(OBJECTS["InferencePool"]["spec"], POOL_SPEC)

    (tmp_path / "wrong.yaml").write_text(yaml.dump(OBJECTS["Deployment"]).replace("livenessProbe", "livenesProbe"))
    assert validate(tmp_path / "wrong.yaml").returncode == 1


def test_they_agree_on_pods_ports_and_times():
    pool, config = OBJECTS["InferencePool"]["spec"], yaml.safe_load(CONFIG)
    assert pool["selector"]["matchLabels"] == OBJECTS["Service"]["spec"]["selector"] == POD["metadata"]["labels"]
    port = CONTAINER["ports"][0]["containerPort"]
    assert pool["targetPorts"] == [{"number": port}] and f"--port={port}" in CONTAINER["args"]

    delay, readiness = config["serve_drain_delay_s"], CONTAINER["readinessProbe"]
    assert readiness["periodSeconds"] * readiness["failureThreshold"] + readiness["timeoutSeconds"] < delay
    assert delay + config["serve_graceful_shutdown_timeout_s"] + 10 < POD["spec"]["terminationGracePeriodSeconds"]
    startup = CONTAINER["startupProbe"]
    assert (
        startup["periodSeconds"] * startup["failureThreshold"]
        < OBJECTS["Deployment"]["spec"]["progressDeadlineSeconds"]
    )
    assert config["health_config"]["probe_timeout_s"] < CONTAINER["livenessProbe"]["timeoutSeconds"]


@pytest.fixture(scope="module")
def pod(tmp_path_factory):
    """The container's command, with a tiny model, on loopback and with no wait at the end."""
    folder = tmp_path_factory.mktemp("pod")
    (folder / "config.yaml").write_text(yaml.dump({**yaml.safe_load(CONFIG), "serve_drain_delay_s": 0}))
    assert "serve_drain_delay_s" in CONFIG
    verb, _, *flags = CONTAINER["args"]
    here = {"--host": "127.0.0.1", "--port": 0, "--config": folder / "config.yaml", "--store": f"sqlite://{folder}/db"}
    assert verb == "serve"
    names = [flag.split("=")[0] for flag in flags]
    with serving(
        TINY / "llama3",
        *(f"{name}={here[name]}" if name in here else flag for name, flag in zip(names, flags, strict=True)),
    ) as url:
        yield url


def test_every_route_and_metric_that_they_name_exists(pod):
    for probe in ["startupProbe", "readinessProbe", "livenessProbe"]:
        assert urllib.request.urlopen(pod + CONTAINER[probe]["httpGet"]["path"]).status == 200
    scraped = urllib.request.urlopen(pod + POD["metadata"]["annotations"]["prometheus.io/path"]).read().decode()
    named = set(re.findall(r"\b(?:vllm:|trtllm_)\w+", "".join(file.read_text() for file in MANIFESTS)))
    assert OBJECTS["HorizontalPodAutoscaler"]["spec"]["metrics"][0]["pods"]["metric"]["name"] in named
    assert named <= set(re.findall(r"^([\w:]+)\{", scraped, re.MULTILINE))


def test_the_replica_with_several_gpus_has_one_for_each_rank_and_a_command_that_runs(tmp_path):
    file = ROOT / "deploy/kubernetes/several-gpus/deployment.yaml"
    assert validate(file).returncode == 0
    pod = yaml.safe_load(file.read_text())["spec"]["template"]
    [container] = pod["spec"]["containers"]
    assert pod["metadata"] == POD["metadata"]
    flags = dict(flag.split("=") for flag in container["args"][2:])
    assert int(flags["--tp_size"]) == container["resources"]["limits"]["nvidia.com/gpu"]

    (tmp_path / "config.yaml").write_text(yaml.dump({**yaml.safe_load(CONFIG), "serve_drain_delay_s": 0}))
    flags |= {"--backend": "cpu", "--host": "127.0.0.1", "--port": 0}
    flags |= {"--config": tmp_path / "config.yaml", "--store": f"sqlite://{tmp_path}/db"}
    with serving(TINY / "llama3", *(f"{name}={value}" for name, value in flags.items())) as url:
        assert urllib.request.urlopen(url + container["livenessProbe"]["httpGet"]["path"]).status == 200


def test_all_that_the_dockerfile_names_exists():
    verb, *args = json.loads(re.search(r"^CMD (.*)", DOCKERFILE, re.MULTILINE)[1])
    usage = subprocess.run([BINARY, verb, "--help"], capture_output=True, text=True, check=True).stdout
    assert all(f"{flag} " in usage for flag in args if flag.startswith("--"))
    version = re.search(r"FROM rust:([\d.]+)", DOCKERFILE)[1]
    assert f'rust-version = "{version}"' in (ROOT / "Cargo.toml").read_text()
    manifest = (ROOT / "crates/serve/Cargo.toml").read_text()
    assert all(f'name = "{name}"' in manifest for name in re.findall(r"--package (\S+)", DOCKERFILE))
    assert all(f"\n{name} = [" in manifest for name in re.findall(r"--features (\S+)", DOCKERFILE))
