"""AWS_PROFILE, against a real S3 server."""

import os

import pytest

import shardwell as sw
from shardwell_server.stores.locations import open_store
from support.s3 import KEY, SECRET


@pytest.fixture
def aws(s3, tmp_path, monkeypatch):
    """The folder `~/.aws`, whose profile `team` reaches the server."""
    for name in [each for each in os.environ if each.startswith("AWS_")]:
        monkeypatch.delenv(name)
    endpoint = s3.environment["AWS_ENDPOINT_URL"]
    variables = {"HOME": tmp_path, "AWS_ALLOW_HTTP": "true", "AWS_METADATA_ENDPOINT": endpoint}
    for name, value in variables.items():
        monkeypatch.setenv(name, str(value))
    (folder := tmp_path / ".aws").mkdir()
    place = f"region = us-east-1\nendpoint_url = {endpoint}\n"
    (folder / "config").write_text(
        f"[profile team]\n{place}[profile stale]\n{place}[profile sso]\n{place}sso_session = a\n"
    )
    (folder / "credentials").write_text(
        f"[stale]\naws_access_key_id = {KEY}\naws_secret_access_key = wrong\n"
        f"[team]\naws_access_key_id = {KEY}\naws_secret_access_key = {SECRET}\n"
    )
    return folder


def write_to(name):
    open_store(f"s3://models/{name}", deadline_s=1).put("file", [memoryview(b"content")])


def test_the_profile_gives_the_keys_and_the_endpoint(s3, aws, name, monkeypatch):
    monkeypatch.setenv("AWS_PROFILE", "team")
    write_to(name)
    assert s3.keys(name) == [f"{name}/file"]


@pytest.mark.parametrize("profile", ["stale", "sso"])
def test_keys_in_the_environment_come_first(s3, aws, name, monkeypatch, profile):
    monkeypatch.setenv("AWS_PROFILE", profile)
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", KEY)
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", SECRET)
    write_to(name)
    assert s3.keys(name) == [f"{name}/file"]


@pytest.mark.parametrize("profile", ["absent", "sso"])
def test_a_profile_that_gives_no_keys_is_refused_by_name(aws, name, monkeypatch, profile):
    monkeypatch.setenv("AWS_PROFILE", profile)
    with pytest.raises(sw.CheckpointError, match=f"AWS_PROFILE.*{profile}"):
        open_store(f"s3://models/{name}")


def test_a_malformed_file_is_named_and_not_quoted(aws, name, monkeypatch):
    monkeypatch.setenv("AWS_PROFILE", "team")
    (aws / "credentials").write_text(f"aws_secret_access_key = {SECRET}\n")
    with pytest.raises(sw.CheckpointError, match="credentials") as refusal:
        open_store(f"s3://models/{name}")
    assert SECRET not in str(refusal.value)
