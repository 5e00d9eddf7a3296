"""Each alert stays quiet on a healthy cluster and fires on its fault, according to promtool."""

import json
import subprocess

import pytest
import yaml

from support import needs
from support.shards import ROOT

RULES = ROOT / "k8s/components/monitoring/alerts.yaml"
ROWS = 'shardwell_table_rows{table="t",kind="sparse",'
CACHE_LIMIT = "shardwell_spill_cache_limit_bytes{"
BUCKET = 'shardwell_request_seconds_bucket{operation="Pull",le='


def refusals(code):
    return f'shardwell_refusals_total{{code="{code}",'


# A series is its name and open label list; values are per minute, for 40 minutes.
HEALTHY = {
    "up{": "1x40",
    "shardwell_shards{": "2x40",
    "shardwell_primary{": "1x40",
    "shardwell_member{": "1x40",
    "shardwell_ready{": "1x40",
    "shardwell_serving_in_step{": "1x40",
    "shardwell_damaged_tables{": "0x40",
    "shardwell_resizing{": "0x40",
    "shardwell_resize_copied{": "0x40",
    "shardwell_pending_changes{": "0x40",
    "shardwell_failed_saves_total{": "0x40",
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
RESTARTED = {"process_start_time_seconds{": "5x20 1200x19"}
GONE = dict.fromkeys([*HEALTHY, "shardwell_shard{"], "stale")
RESIZING = {"shardwell_resizing{": "0x2 1x37", "shardwell_pending_changes{": "0x2 1x37"}
IDLE = {"shardwell_member{": "0x40", "shardwell_primary{": "0x40", ROWS: "stale"}
FAULTS = [
    (None, {}),
    ("ShardDown", {"up{": "1x20 0x19"}),
    ("ShardDown TooFewPods", GONE),
    ("ShardDown", {"shardwell_ready{": "1x20 0x19", ROWS: "90000x20 9x19", **RESTARTED}),
    ("RowsLost", {ROWS: "200000x20 stale", "process_start_time_seconds{": "5x20 1200x19"}),
    ("RowsLost", {ROWS: "90000x20 100x19", "process_start_time_seconds{": "5x20 1200x19"}),
    (None, {"process_start_time_seconds{": "5x20 1200x19"}),  # restarted, and loaded again
    ("ShardDown", {"shardwell_primary{": "1x20 0x19"}),
    ("NoBackup", {"shardwell_backup_in_step{": "1x20 0x19"}),
    ("DiskFull", {refusals("disk_full"): "0x37 1x2"}),
    ("ServingStale", {"shardwell_serving_lag_seconds{": "0+60x40"}),
    ("ServingStuck", {"shardwell_serving_in_step{": "1x20 0x19"}),
    ("MemoryLow", {"process_resident_memory_bytes{": "90x40"}),
    (None, {"process_resident_memory_bytes{": "90x40", CACHE_LIMIT: "50x40"}),
    ("MemoryLow", {"process_resident_memory_bytes{": "90x40", CACHE_LIMIT: "10x40"}),
    ("RefusingRows", {refusals("out_of_memory"): "0x37 1x2"}),
    ("CheckpointOld", {"shardwell_checkpoint_age_seconds{": "22000+60x40"}),
    ("StoreFailing", {refusals("store_failed"): "0x20 1x19"}),
    ("Overloaded", {refusals("busy"): "0+60x40"}),
    ("Overloaded", {BUCKET + '"0.25",': "0+300x40"}),
    ("KeysSkewed", {ROWS: "900000x40"}),
    ("InternalErrors", {refusals("internal"): "0x30 1x9"}),
    ("DiskFailed", {refusals("disk_failed"): "0x20 1x19"}),
    ("TableDamaged", {"shardwell_damaged_tables{": "0x20 1x19"}),
    ("ScheduledSaveFailed", {"shardwell_failed_saves_total{": "0x20 1x19"}),
    ("ResizeStuck", RESIZING | {"shardwell_resize_copied{": "0+0.02x20 0.4x19"}),
    (None, RESIZING | {"shardwell_resize_copied{": "0+0.02x40", ROWS: "900000x40"}),
    ("ChangeStuck", {"shardwell_pending_changes{": "1x40"}),
]
SERVING = HEALTHY | {"shardwell_primary{": "0x40", "shardwell_shards{": "1x40", ROWS: "900000x40"}
# What else a shared Prometheus has, under the same names of instances.
OTHERS = [
    {"series": f'{name}{{job="kubelet",instance="shardwell-1",path="{path}"}}', "values": values}
    for name, values in (
        ("up", "0x40"),
        ("process_resident_memory_bytes", "999x40"),
        ("process_start_time_seconds", "0+1x40"),
    )
    for path in "ab"
]


def cluster(*shards, job="shardwell", namespace="ours"):
    labels = f'job="{job}",namespace="{namespace}"'
    return [
        {"series": f'{name}{labels},instance="{job}-{number}"}}', "values": values}
        for number, shown in enumerate(shards)
        for name, values in ({"shardwell_shard{": f"{number}x40"} | shown).items()
    ]


def expect(folder, alerts, series):
    """At the end, exactly these alerts fire, once each."""
    firing = [
        {"labels": f'{{alertname="Shardwell{each}"}}', "value": 1}
        for each in (alerts or "").split()
    ]
    check = {
        "expr": 'count by (alertname) (ALERTS{alertstate="firing"})',
        "eval_time": "40m",
        "exp_samples": firing,
    }
    case = {"interval": "1m", "input_series": series, "promql_expr_test": [check]}
    (folder / "case.json").write_text(json.dumps({"rule_files": [str(RULES)], "tests": [case]}))
    subprocess.run([needs.program("promtool"), "test", "rules", folder / "case.json"], check=True)


@pytest.mark.parametrize(("alerts", "fault"), FAULTS)
def test_a_fault_on_one_shard_fires_its_alert_alone(tmp_path, alerts, fault):
    """Beside other programs, a serving cluster and a healthy cluster in another namespace."""
    others = OTHERS + cluster(SERVING, job="shardwell-serving")
    others += cluster(*[HEALTHY | {"shardwell_shards{": "3x40"}] * 3, namespace="theirs")
    expect(tmp_path, alerts, others + cluster(HEALTHY, HEALTHY | fault))


@pytest.mark.parametrize(
    "third",
    [
        IDLE | {"shardwell_shards{": "5x40"},  # a spare that knows an earlier count
        IDLE | RESTARTED | {ROWS: "90000x10 stale"},  # retired, and then restarted
        {"shardwell_primary{": "0x40", ROWS: "90000x20 9x19"} | RESTARTED,  # a backup that copies
    ],
)
def test_a_process_that_serves_no_rows_is_no_fault(tmp_path, third):
    full = HEALTHY | {ROWS: "200000x40"}
    expect(tmp_path, None, cluster(full, full, HEALTHY | third))


def test_a_restart_after_a_great_resize_has_lost_no_rows(tmp_path):
    grown = HEALTHY | RESTARTED | {"shardwell_shards{": "1x10 5x29", ROWS: "90000x10 18000x29"}
    expect(tmp_path, None, cluster(*[grown] * 5))


@pytest.mark.parametrize("job", ["shardwell", "shardwell-serving"])
@pytest.mark.parametrize("ending", ["0x19", "stale"])
def test_a_whole_cluster_that_is_down_is_missed_beside_a_healthy_one(tmp_path, job, ending):
    down = GONE | {"up{": f"1x20 {ending}"}
    healthy = cluster(HEALTHY, HEALTHY, namespace="theirs")
    expect(tmp_path, "ShardDown", healthy + cluster(down, down, job=job))


def test_a_serving_shard_that_is_down_and_a_cluster_that_never_came_up_are_missed(tmp_path):
    serving = cluster(SERVING | {"shardwell_shards{": "2x40"}, job="shardwell-serving")
    expect(tmp_path, "ShardDown", cluster(HEALTHY, HEALTHY) + serving)
    expect(tmp_path, "ShardDown", OTHERS)


def test_every_alert_is_valid_tested_and_in_the_manual():
    subprocess.run([needs.program("promtool"), "check", "rules", RULES], check=True)
    alerts = {rule["alert"] for rule in yaml.safe_load(RULES.read_text())["groups"][0]["rules"]}
    assert alerts == {f"Shardwell{each}" for names, _ in FAULTS for each in (names or "").split()}
    assert all(f"`{alert}`" in (ROOT / "docs/monitoring.md").read_text() for alert in alerts)
