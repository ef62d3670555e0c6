"""The Prometheus alerting rules, evaluated by promtool."""

import os
import re
import shutil
from typing import get_args

import pytest
import yaml
from commands import ROOT, run_command

from nextitem.service.health import ProblemCode
from nextitem.service.metrics import MetricsCollector

RULES_FILE = ROOT / "docker" / "alerts.yml"
requires_promtool = pytest.mark.skipif(
    not shutil.which("promtool") and not os.environ.get("CI"), reason="promtool is not installed"
)
# Each series is healthy for ten minutes, and then faulty for ten.
FAULTS = [
    ("NextitemReplicaDown", 'up{job="nextitem"}', "1x10 0x10"),
    ("NextitemRedisUnavailable", 'nextitem_health_problem{code="redis_unavailable"}', "0x10 1x10"),
    ("NextitemWritesRefused", 'nextitem_health_problem{code="writes_refused"}', "0x10 1x10"),
    ("NextitemEventRequestsFailing", "nextitem_refused_event_requests_total", "0x10 1+1x10"),
    ("NextitemDataLost", 'nextitem_health_problem{code="data_lost"}', "0x10 1x10"),
    ("NextitemStaleCopy", 'nextitem_health_problem{code="stale_copy"}', "0x10 1x10"),
    ("NextitemRedisMemoryHigh", "nextitem_redis_memory_used_ratio", "0.5x10 0.9x10"),
]


@requires_promtool
def test_promtool_accepts_the_rules():
    result = run_command("promtool", "check", "rules", RULES_FILE)
    assert f"{len(FAULTS)} rules found" in result.stdout


@requires_promtool
def test_each_alert_fires_only_during_its_fault(tmp_path):
    expression = 'count by (alertname) (ALERTS{alertstate="firing"})'
    cases = [
        {
            "interval": "1m",
            "input_series": [{"series": series, "values": values}],
            "promql_expr_test": [
                {"expr": expression, "eval_time": "10m", "exp_samples": []},
                {
                    "expr": expression,
                    "eval_time": "20m",
                    "exp_samples": [{"labels": f'{{alertname="{alert_name}"}}', "value": 1}],
                },
            ],
        }
        for alert_name, series, values in FAULTS
    ]
    test_file = tmp_path / "test.yml"
    test_file.write_text(yaml.safe_dump({"rule_files": [str(RULES_FILE)], "tests": cases}))
    assert "SUCCESS" in run_command("promtool", "test", "rules", test_file).stdout


def test_the_rules_cover_every_problem_and_use_only_exported_series():
    problems = dict.fromkeys(get_args(ProblemCode), False)
    exported = MetricsCollector({}, False, problems, 0.5, None).render_text().decode()
    rule_series = set(re.findall(r"nextitem_\w+(?:\{.*?\})?", RULES_FILE.read_text()))

    assert rule_series <= {line.split()[0] for line in exported.splitlines()}
    assert {f'nextitem_health_problem{{code="{code}"}}' for code in problems} <= rule_series
