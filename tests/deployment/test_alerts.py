"""Each alert stays quiet on a healthy cluster and fires on its fault, according to promtool."""

import subprocess

import pytest
import yaml

from support import needs
from support.shards import ROOT

RULES = ROOT / "k8s/components/monitoring/alerts.yaml"
ROWS = 'shardwell_table_rows{table="t",kind="sparse",'
BUCKET = 'shardwell_request_seconds_bucket{operation="Pull",le='


def refusals(code):
    return f'shardwell_refusals_total{{code="{code}",'


# A series is its name and open label list; values are per minute, for 40 minutes.
HEALTHY = {
    "up{": "1x40",
    "shardwell_shards{": "2x40",
    "shardwell_primary{": "1x40",
    "shardwell_backup_in_step{": "1x40",
    "shardwell_serving_lag_seconds{": "60x40",
    "process_start_time_seconds{": "5x40",
    "process_resident_memory_bytes{": "50x40",
    "shardwell_rows_limit_bytes{": "100x40",
    "shardwell_checkpoint_age_seconds{": "0+60x40",
    'shardwell_keys_total{operation="push",': "0+100x40",
    ROWS: "90000x40",
    BUCKET + '"0.25",': "0+600x40",
    BUCKET + '"5",': "0+600x40",
    BUCKET + '"+Inf",': "0+600x40",
    **{refusals(code): "0x40" for code in ("busy", "internal", "out_of_memory", "store_failed")},
}
FAULTS = [
    (None, {}),
    ("ShardDown", {"up{": "1x20 0x19"}),
    ("ShardDown", {"up{": "1x20 stale"}),
    ("RowsLost", {ROWS: "200000x20 stale", "process_start_time_seconds{": "5x20 1200x19"}),
    ("RowsLost", {ROWS: "90000x20 100x19", "process_start_time_seconds{": "5x20 1200x19"}),
    (None, {"process_start_time_seconds{": "5x20 1200x19"}),  # restarted, and loaded again
    ("ShardDown", {"shardwell_primary{": "1x20 0x19"}),
    ("NoBackup", {"shardwell_backup_in_step{": "1x20 0x19"}),
    ("DiskFull", {refusals("disk_full"): "0x37 1x2"}),
    ("ServingStale", {"shardwell_serving_lag_seconds{": "0+60x40"}),
    ("MemoryLow", {"process_resident_memory_bytes{": "90x40"}),
    ("RefusingRows", {refusals("out_of_memory"): "0x37 1x2"}),
    ("CheckpointOld", {"shardwell_checkpoint_age_seconds{": "22000+60x40"}),
    ("StoreFailing", {refusals("store_failed"): "0x20 1x19"}),
    ("Overloaded", {refusals("busy"): "0+60x40"}),
    ("Overloaded", {BUCKET + '"0.25",': "0+300x40"}),
    ("KeysSkewed", {ROWS: "900000x40"}),
    ("InternalErrors", {refusals("internal"): "0x30 1x9"}),
]


@pytest.mark.parametrize(("alert", "fault"), FAULTS)
def test_a_fault_on_one_shard_fires_its_alert_alone(tmp_path, alert, fault):
    series = [
        {"series": f'{name}job="shardwell",instance="shardwell-{shard}"}}', "values": values}
        for shard, shown in enumerate([HEALTHY, HEALTHY | fault])
        for name, values in shown.items()
    ]
    firing = [{"labels": f'{{alertname="Shardwell{alert}"}}', "value": 1}] if alert else []
    check = {
        "expr": 'count by (alertname) (ALERTS{alertstate="firing"})',
        "eval_time": "40m",
        "exp_samples": firing,
    }
    case = {"interval": "1m", "input_series": series, "promql_expr_test": [check]}
    (tmp_path / "case.yaml").write_text(yaml.dump({"rule_files": [str(RULES)], "tests": [case]}))
    subprocess.run([needs.program("promtool"), "test", "rules", tmp_path / "case.yaml"], check=True)


def test_every_alert_is_valid_tested_and_in_the_manual():
    subprocess.run([needs.program("promtool"), "check", "rules", RULES], check=True)
    alerts = {rule["alert"] for rule in yaml.safe_load(RULES.read_text())["groups"][0]["rules"]}
    assert alerts == {f"Shardwell{alert}" for alert, _ in FAULTS if alert}
    assert all(f"`{alert}`" in (ROOT / "docs/operations.md").read_text() for alert in alerts)
