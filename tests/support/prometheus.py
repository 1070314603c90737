"""A real Prometheus, set up from the chart's PodMonitors as the Prometheus Operator would."""

import math
from contextlib import contextmanager
from urllib.parse import urlencode

import yaml

from kvpush_lab import client, paths
from kvpush_lab.processes import Daemon, free_port, wait_until


def scrape_config(monitor, endpoint, kubeconfig):
    selector = monitor["spec"]["selector"]
    terms = [f"{name}={value}" for name, value in selector.get("matchLabels", {}).items()]
    terms += [term["key"] for term in selector.get("matchExpressions", ()) if term["operator"] == "Exists"]
    discovery = {
        "role": "pod",
        "kubeconfig_file": str(kubeconfig),
        "selectors": [{"role": "pod", "label": ",".join(terms)}],
    }
    usual = [
        {"action": "keep", "source_labels": ["__meta_kubernetes_pod_container_port_name"], "regex": endpoint["port"]},
        {"source_labels": ["__meta_kubernetes_namespace"], "target_label": "namespace"},
        {"source_labels": ["__meta_kubernetes_pod_name"], "target_label": "pod"},
    ]
    own, of_series = (
        [
            {"source_labels": r["sourceLabels"], "target_label": r["targetLabel"], "regex": r.get("regex", "(.*)")}
            for r in endpoint.get(field, ())
        ]
        for field in ("relabelings", "metricRelabelings")
    )
    return {
        "job_name": f"{monitor['metadata']['name']}/{endpoint['port']}",
        "scrape_interval": endpoint["interval"],
        "honor_labels": endpoint.get("honorLabels", False),
        "kubernetes_sd_configs": [discovery],
        "relabel_configs": usual + own,
        "metric_relabel_configs": of_series,
    }


@contextmanager
def prometheus(program, kubectl, folder):
    """Yields a function that says whether a query gives a number."""
    values = "--set=monitoring.podMonitors.enabled=true,monitoring.podMonitors.interval=2s"
    rendered = filter(None, yaml.safe_load_all(kubectl.helm("template", "kvpush", paths.CHART, values)))
    monitors = [each for each in rendered if each["kind"] == "PodMonitor"]
    jobs = [scrape_config(m, port, kubectl.kubeconfig) for m in monitors for port in m["spec"]["podMetricsEndpoints"]]
    (folder / "prometheus.yaml").write_text(yaml.safe_dump({"scrape_configs": jobs}))
    address = f"127.0.0.1:{free_port()}"
    flags = [f"--config.file={folder}/prometheus.yaml", f"--storage.tsdb.path={folder}/data"]
    daemon = Daemon([program, *flags, f"--web.listen-address={address}"], folder / "prometheus.log", env={})

    def has_data(query):
        reply = client.request_json(f"http://{address}/api/v1/query?{urlencode({'query': query})}")
        return any(math.isfinite(float(series["value"][1])) for series in reply["data"]["result"])

    try:
        wait_until(lambda: client.try_json(f"http://{address}/api/v1/query?query=1"), "Prometheus", needs=[daemon])
        yield has_data
    finally:
        daemon.kill()
