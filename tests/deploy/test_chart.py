import re
from importlib.metadata import version

import pytest
import yaml

from ebbtide.model.kinds import CONFIG_MAP, DEPLOYMENT, NAMESPACE, STATE_KINDS
from tests.support.chart import CHART, RELEASE, HelmError, install, render

READING = {"get", "list", "watch"}


def grants(**values):
    objects = render(**values)
    rules = objects["ClusterRole"]["rules"] + objects["Role"]["rules"]
    return {
        (verb, group, resource)
        for rule in rules
        for verb in rule["verbs"]
        for group in rule["apiGroups"]
        for resource in rule["resources"]
    }


def container(objects):
    return objects["Deployment"]["spec"]["template"]["spec"]["containers"][0]


def environment(objects):
    return {variable["name"]: variable.get("value") for variable in container(objects)["env"]}


def test_the_chart_deploys_this_version():
    assert container(render())["image"] == f"ebbtide:{version('ebbtide')}"


@pytest.mark.parametrize("provider", ["fake", "aws", "clusterapi"])
def test_by_default_it_is_a_dry_run_that_may_only_read(provider):
    assert environment(render(provider={"name": provider}))["EBBTIDE_DRY_RUN"] == "true"
    assert {verb for verb, _, _ in grants(provider={"name": provider})} <= READING


def test_it_may_watch_every_kind_that_decisions_are_made_from():
    kinds = [(kind.api_version.rpartition("/")[0], kind.plural) for kind in STATE_KINDS]
    assert {(verb, *kind) for verb in ("list", "watch") for kind in kinds} <= grants()


def test_a_providers_permissions_are_granted_to_that_provider_only():
    def of(name, **options):
        return grants(dryRun=False, provider={"name": name, "options": options})

    common = of("aws")
    assert of("fake") - common == {("create", "", "nodes"), ("patch", "", "nodes/status"), ("patch", "", "pods/status")}
    assert {group for _, group, _ in of("clusterapi") - common} == {
        "cluster.x-k8s.io",
        "infrastructure.cluster.x-k8s.io",
    }
    assert of("clusterapi", kubeconfig="/etc/management/value") == common


def test_settings_and_provider_options_reach_the_daemon_as_text():
    objects = render(
        settings={"multi-node-timeout": "30s", "scale-up": True, "spot-diversity": 10_000_000, "move-cost": 0.01},
        provider={"name": "aws", "options": {"tags": 'a: "b"\nc'}},
    )
    expected = {"MULTI_NODE_TIMEOUT": "30s", "SCALE_UP": "true", "SPOT_DIVERSITY": "10000000", "MOVE_COST": "0.01"}
    assert {name: environment(objects)[f"EBBTIDE_{name}"] for name in expected} == expected
    assert '--provider-option=tags=a: "b"\nc' in container(objects)["args"]


@pytest.mark.parametrize(
    ("values", "complaint"),
    [
        ({"dryrun": False}, "dryrun"),
        ({"dryRun": "no"}, "dryRun"),
        ({"settings": {"dry-run": False}}, "set by the chart"),
        ({"catalog": "x" * 1_100_000}, "1 MB"),
    ],
)
def test_values_that_would_not_do_what_they_seem_to_are_refused(values, complaint):
    with pytest.raises(HelmError, match=complaint):
        render(**values)


def test_a_new_catalog_restarts_the_pods():
    old, new = (render(catalog=text)["Deployment"]["spec"]["template"] for text in ("old", "new"))
    assert old != new


def test_monitoring_is_optional_and_alerts_use_documented_metrics():
    assert not {"ServiceMonitor", "PrometheusRule"} & set(render())
    objects = render(monitoring={"serviceMonitor": True, "alerts": True, "labels": {"release": "prometheus"}})
    for kind in ("ServiceMonitor", "PrometheusRule"):
        assert objects[kind]["metadata"]["labels"]["release"] == "prometheus"
    used = {name.removesuffix("_bucket") for name in re.findall(r"ebbtide_\w+", yaml.dump(objects["PrometheusRule"]))}
    documented = set(re.findall(r"ebbtide_\w+", (CHART.parents[2] / "docs" / "observability.md").read_text()))
    assert used and used <= documented


@pytest.mark.real
def test_it_installs_and_its_pods_meet_the_restricted_security_standard(plane):
    catalog = 'Prices: "March"\r\n  instance_type;price\r\nsmall;0,1\r\n'
    assert "ebbtide_would_remove_nodes" in install(plane, catalog=catalog)
    assert plane.get(CONFIG_MAP, "ebbtide-catalog", RELEASE)["data"] == {"catalog.csv": catalog}

    plane.patch(NAMESPACE, RELEASE, {"metadata": {"labels": {"pod-security.kubernetes.io/enforce": "restricted"}}})
    template = plane.get(DEPLOYMENT, RELEASE, RELEASE)["spec"]["template"]
    metadata = {"name": "replica", "namespace": RELEASE}
    pod = plane.create({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": template["spec"]})
    assert pod["spec"]["priority"] == 1_000_000_000
