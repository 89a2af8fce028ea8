"""The dashboard and the alert rules in deploy/monitoring, against what a real Prometheus scrapes from a real server."""

import itertools
import json
import math
import re
import shutil
import socket
import subprocess
import time
import urllib.error
import urllib.parse
import urllib.request
from contextlib import contextmanager
from hashlib import sha256

import pytest
import yaml
from conftest import ROOT, TINY, serving

pytestmark = pytest.mark.skipif(
    not (shutil.which("prometheus") and shutil.which("promtool")),
    reason="Prometheus is not installed; `.ci/apt prometheus` installs it",
)

ALERTS_FILE = ROOT / "deploy/monitoring/alerts.yaml"
RULES = {rule["alert"]: rule for group in yaml.safe_load(ALERTS_FILE.read_text())["groups"] for rule in group["rules"]}
DASHBOARD = json.loads((ROOT / "deploy/monitoring/dashboard.json").read_text())
PANELS = [panel for panel in DASHBOARD["panels"] if panel["type"] != "row"]
PAGE = (ROOT / "docs/monitoring.md").read_text()

MODEL_NAME = "llama3"
# Each tenant's key is its name. The second is soon over its limit, which gives the 429s.
SERVER_CONFIG = {
    "speculative_config": {"decoding_type": "NGram", "max_draft_len": 3},
    "tenants": [
        {"name": "search", "api_key_sha256": sha256(b"search").hexdigest()},
        {"name": "support", "api_key_sha256": sha256(b"support").hexdigest(), "requests_per_minute": 1},
    ],
}


class Prometheus:
    def __init__(self, url, target):
        self.url = url
        self.target = target

    def get(self, route, **parameters):
        with urllib.request.urlopen(f"{self.url}/api/v1/{route}?{urllib.parse.urlencode(parameters)}") as response:
            return json.load(response)["data"]

    def query(self, expression):
        return self.get("query", query=expression)["result"]

    def series(self, selector):
        """The labels of each series that matches."""
        return self.get("series", **{"match[]": selector})


@contextmanager
def scraping(target, folder):
    """Runs Prometheus with the configuration that the docs give, but for its target and its pace."""
    config = yaml.safe_load(re.search(r"```yaml\n(# prometheus.yml\n.*?)```", PAGE, re.DOTALL)[1])
    config["global"] = {"scrape_interval": "200ms", "evaluation_interval": "500ms"}
    config["rule_files"] = [str(ROOT / file) for file in config["rule_files"]]
    [job] = config["scrape_configs"]
    job["static_configs"] = [{"targets": [target]}]
    (folder / "prometheus.yml").write_text(yaml.dump(config))
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    command = ["prometheus", "--config.file=prometheus.yml", "--storage.tsdb.path=data", "--log.level=warn"]
    with subprocess.Popen([*command, f"--web.listen-address={address}"], cwd=folder) as process:
        try:
            yield Prometheus(f"http://{address}", target)
        finally:
            process.terminate()


def send_traffic(url):
    body = json.dumps({"prompt": "one two three " * 20, "max_tokens": 32, "temperature": 0}).encode()
    for key in ["search", "support"]:
        try:
            urllib.request.urlopen(urllib.request.Request(f"{url}/v1/completions", body, {"x-api-key": key})).close()
        except urllib.error.HTTPError as error:
            assert (key, error.code) == ("support", 429)


def has_seen_traffic(prometheus):
    """Whether the scrapes span two 429s, and so a whole round of requests."""
    try:
        return bool(prometheus.query("changes(trtllm_tenant_request_error_total[1m]) > 1"))
    except OSError:
        return False


@pytest.fixture(scope="module")
def prometheus(tmp_path_factory):
    folder = tmp_path_factory.mktemp("monitoring")
    (folder / "hilt.yaml").write_text(yaml.dump(SERVER_CONFIG))
    with (
        serving(TINY / MODEL_NAME, "--config", folder / "hilt.yaml") as url,
        scraping(url.removeprefix("http://"), folder) as prometheus,
    ):
        # Prometheus looks for its targets five seconds after it starts.
        deadline = time.monotonic() + 60
        while not has_seen_traffic(prometheus):
            assert time.monotonic() < deadline, "Prometheus has not scraped the server"
            send_traffic(url)
            time.sleep(0.2)
        yield prometheus


def interpolate(expression, model=".*", instance=".*"):
    """What Grafana sends for a query. The defaults are its choice `All`."""
    return expression.replace("$__rate_interval", "5m").replace("$model", model).replace("$instance", instance)


def assert_metrics_and_labels_exist(prometheus, expression):
    """A misspelled name is no error in PromQL, and it need not even make the result empty."""
    selectors = re.findall(r"([a-z_:]\w*)\{(.*?)\}", expression)
    assert set(re.findall(r"\btrtllm_\w+", expression)) <= {metric for metric, _ in selectors}
    grouping = set(re.findall(r"\w+", " ".join(re.findall(r"\bby \((.*?)\)", expression))))
    for metric, matchers in selectors:
        series = prometheus.series(f"{metric}{{{matchers}}}")
        assert series, f"nothing matches {metric}{{{matchers}}}"
        assert grouping | set(re.findall(r"(\w+)[=!]", matchers)) <= series[0].keys(), metric


@pytest.mark.parametrize("panel", PANELS, ids=lambda panel: panel["title"])
def test_each_panel_has_data(prometheus, panel):
    assert panel["description"] and panel["datasource"]["uid"] == "${datasource}"
    for target in panel["targets"]:
        expression = target["expr"]
        assert_metrics_and_labels_exist(prometheus, interpolate(expression))
        result = prometheus.query(interpolate(expression, MODEL_NAME, prometheus.target))
        # The quantiles of a tenant that gets only 429s are NaN.
        assert any(math.isfinite(float(series["value"][1])) for series in result), expression
        legend_labels = set(re.findall(r"\{\{(\w+)\}\}", target.get("legendFormat", "")))
        assert all(legend_labels <= series["metric"].keys() for series in result), expression

        # Every selector obeys both variables.
        for matchers in re.findall(r"\{(.*?)\}", expression):
            assert 'model_name=~"$model"' in matchers and 'instance=~"$instance"' in matchers


def test_the_variables_list_the_models_and_the_instances(prometheus):
    choices = {}
    for variable in DASHBOARD["templating"]["list"]:
        if variable["type"] == "query":
            selector, label = re.fullmatch(r"label_values\((.*), (\w+)\)", variable["query"]).groups()
            choices[variable["name"]] = [series[label] for series in prometheus.series(interpolate(selector))]
    assert choices == {"model": [MODEL_NAME], "instance": [prometheus.target]}


def test_no_panels_overlap():
    panels = DASHBOARD["panels"]
    cells = [
        cell
        for box in (panel["gridPos"] for panel in panels)
        for cell in itertools.product(range(box["x"], box["x"] + box["w"]), range(box["y"], box["y"] + box["h"]))
    ]
    assert len(cells) == len(set(cells))
    assert len({panel["id"] for panel in panels}) == len(panels)


def promtool(*arguments):
    result = subprocess.run(["promtool", *arguments], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


def test_the_rules_are_valid_and_documented():
    promtool("check", "rules", "--lint-fatal", ALERTS_FILE)
    documented = dict(re.findall(r"^\| `(Hilt\w+)` \| (\w+) \|", PAGE, re.MULTILINE))
    assert documented == {name: rule["labels"]["severity"] for name, rule in RULES.items()}


def test_every_metric_and_label_in_the_rules_exists(prometheus):
    for rule in RULES.values():
        assert_metrics_and_labels_exist(prometheus, rule["expr"])
    loaded = [rule for group in prometheus.get("rules")["groups"] for rule in group["rules"]]
    assert {rule["name"] for rule in loaded} == RULES.keys()
    assert not any(rule["health"] == "err" or rule["state"] == "firing" for rule in loaded)


# A scenario is half an hour of a server's life, in promtool's notation, with a sample each minute.
MINUTES = 30


def steady(value):
    return f"{value}+0x{MINUTES}"


def per_minute(count):
    return f"0+{count}x{MINUTES}"


def errors(status):
    return f'trtllm_request_error_total{{http_code="{status}"}}'


def latencies(histogram, bound, percent_above):
    """Of a hundred requests a minute, some fall in the bucket just above `bound`."""
    return {
        f"trtllm_{histogram}_seconds_bucket": per_minute(100),
        f'trtllm_{histogram}_seconds_bucket{{le=~"{bound}"}}': per_minute(100 - percent_above),
    }


def slow_first_tokens(percent):
    return latencies("time_to_first_token", r"[0-9]([.].*)?|10([.]0)?", percent)


def slow_output_tokens(percent):
    return latencies("time_per_output_token", r"0[.]([0-4].*|5)", percent)


DISK_FAILURES = "trtllm_kv_cache_disk_failures_total"
PREEMPTIONS = "trtllm_num_preemptions_total"
TENANT_REJECTIONS = 'trtllm_tenant_request_error_total{http_code="429"}'
# A scenario's series replace these. Any series that neither names stays at 0.
HEALTHY = {
    "up": steady(1),
    "trtllm_model_loaded": steady(1),
    "trtllm_max_num_active_requests": steady(64),
    'trtllm_request_success_total{finished_reason="stop"}': per_minute(100),
    **slow_first_tokens(0),
    **slow_output_tokens(0),
}
# Each has its series, and the alerts that fire at any time in it.
SCENARIOS = {
    "healthy": ({}, []),
    "idle": ({selector: steady(0) for selector in HEALTHY if "_total" in selector or "_bucket" in selector}, []),
    "a replica is down": ({"up": steady(0)}, ["HiltReplicaDown"]),
    "a replica restarts": ({"up": "1 0+0x5 1+0x24"}, []),
    "all replicas are gone": ({"trtllm_model_loaded": "1 stale"}, ["HiltNoReplicas"]),
    "a model is loaded only on demand": ({"trtllm_model_loaded": steady(0)}, []),
    "an engine dies": ({"trtllm_model_failed": "0 1 stale"}, ["HiltModelFailed"]),
    "3% of requests fail": ({errors(500): per_minute(3)}, ["HiltServerErrors"]),
    "1% of requests fail": ({errors(500): per_minute(1)}, []),
    "one burst of failures": ({errors(500): "0+0x9 50+0x20"}, []),
    "clients send bad requests": ({errors(400): per_minute(100)}, []),
    "the GPU is unused": ({'trtllm_backend_fallback{to="cpu"}': steady(1)}, ["HiltBackendFallback"]),
    "the disk is full": ({DISK_FAILURES: per_minute(1)}, ["HiltDiskCacheFailing"]),
    "one file of the disk cache is damaged": ({DISK_FAILURES: "0 1+0x29"}, []),
    "6% of requests are rejected": ({errors(429): per_minute(7)}, ["HiltRequestsRejected"]),
    "4% of requests are rejected": ({errors(429): per_minute(4)}, []),
    "the queue stays long": ({"trtllm_num_requests_waiting": steady(65)}, ["HiltQueueBacklog"]),
    "the queue stays short": ({"trtllm_num_requests_waiting": steady(64)}, []),
    "the queue is long for five minutes": ({"trtllm_num_requests_waiting": "500+0x5 0+0x24"}, []),
    "a full KV cache causes preemptions": (
        {PREEMPTIONS: per_minute(10), "trtllm_kv_cache_utilization": steady(0.95)},
        ["HiltKvCacheTooSmall"],
    ),
    "priorities cause preemptions": ({PREEMPTIONS: per_minute(10), "trtllm_kv_cache_utilization": steady(0.5)}, []),
    "the KV cache is just enough": ({"trtllm_kv_cache_utilization": steady(0.95)}, []),
    "6% of first tokens are slow": (slow_first_tokens(6), ["HiltSlowFirstToken"]),
    "4% of first tokens are slow": (slow_first_tokens(4), []),
    "6% of streams are slow": (slow_output_tokens(6), ["HiltSlowOutputTokens"]),
    "4% of streams are slow": (slow_output_tokens(4), []),
    "a tenant stays over its limit": ({TENANT_REJECTIONS: per_minute(10)}, ["HiltTenantRejected"]),
    "a tenant is sometimes over its limit": ({TENANT_REJECTIONS: per_minute(5)}, []),
}


def input_series(prometheus, scenario):
    """The real series that the rules read, with their real labels and the scenario's values."""
    metrics = {metric for rule in RULES.values() for metric in re.findall(r"(\w+)\{", rule["expr"])}
    zeros = (f'{{__name__=~"{"|".join(metrics)}"}}', steady(0))
    values = {}
    for selector, samples in [zeros, *HEALTHY.items(), *scenario.items()]:
        series = prometheus.series(selector)
        assert series, f"nothing matches {selector}"
        for labels in series:
            name = ", ".join(f'{label}="{value}"' for label, value in sorted(labels.items()))
            values[f"{{{name}}}"] = samples
    return [{"series": name, "values": samples} for name, samples in values.items()]


def expect_fired(alerts, matchers=""):
    """Expects exactly these alerts to have fired, among those that the matchers select."""
    return {
        "expr": f'group by (alertname) (count_over_time(ALERTS{{alertstate="firing"{matchers}}}[1h]))',
        "eval_time": f"{MINUTES}m",
        "exp_samples": [{"labels": f'{{alertname="{alert}"}}', "value": 1} for alert in alerts],
    }


def test_each_alert_fires_when_it_should_and_not_otherwise(prometheus, tmp_path):
    assert {alert for _, alerts in SCENARIOS.values() for alert in alerts} == RULES.keys()
    tests = []
    for name, (scenario, alerts) in SCENARIOS.items():
        checks = [expect_fired(alerts)]
        for alert in alerts:
            # The alert has each label that its text quotes.
            quoted = re.findall(r"\$labels\.(\w+)", " ".join(RULES[alert]["annotations"].values()))
            checks.append(expect_fired([alert], "".join(f', {label}!=""' for label in quoted)))
        series = input_series(prometheus, scenario)
        tests.append({"name": name, "interval": "1m", "input_series": series, "promql_expr_test": checks})
    file = tmp_path / "tests.yaml"
    file.write_text(json.dumps({"rule_files": [str(ALERTS_FILE)], "tests": tests}))
    promtool("test", "rules", file)
