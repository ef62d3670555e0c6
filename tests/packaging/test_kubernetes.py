"""The Kubernetes manifest, as far as it goes without a cluster."""

import kubernetes_validate
import pytest
import yaml
from commands import ROOT

from nextitem.service.settings import PREFIX, Settings

OBJECTS = list(yaml.safe_load_all((ROOT / "docker/kubernetes.yaml").read_text()))
PODS = [
    resource["spec"]["template"] for resource in OBJECTS if "template" in resource.get("spec", {})
]
VERSION = "1.33"


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_every_object_fits_the_schema():
    for resource in OBJECTS:
        kubernetes_validate.validate(resource, VERSION, strict=True)
    misspelt = {**OBJECTS[-1], "spec": {"selectors": {}}}
    with pytest.raises(kubernetes_validate.ValidationError):
        kubernetes_validate.validate(misspelt, VERSION, strict=True)


def test_every_service_selects_a_pod_and_every_setting_exists():
    labels = [pod["metadata"]["labels"] for pod in PODS]
    assert all(
        resource["spec"]["selector"] in labels
        for resource in OBJECTS
        if resource["kind"] == "Service"
    )
    names = {name for resource in OBJECTS for name in resource.get("data", ())}
    names |= {v["name"] for pod in PODS for v in pod["spec"]["containers"][0]["env"]}
    known = {PREFIX + name.upper() for name in Settings.model_fields}
    assert {name for name in names if name.startswith(PREFIX)} <= known
