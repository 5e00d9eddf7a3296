"""Reads the profile that AWS_PROFILE names from the AWS tools' files, which obstore does not."""

import configparser
import os

from shardwell.protocol.paths import expand_home

# Settings that make the AWS tools fetch temporary keys. To ignore them would sign the requests as
# somebody else, such as the machine's role.
_KEY_SOURCES = (
    "credential_process",
    "login_session",
    "role_arn",
    "sso_session",
    "sso_start_url",
)
_KEYS = ("aws_access_key_id", "aws_secret_access_key", "aws_session_token")


def profile_options() -> dict[str, str]:
    """Return the profile's keys, region and endpoint as obstore's options.

    As in the AWS tools, a variable in the environment takes precedence over the profile. A profile
    that cannot be used raises `ValueError`.
    """
    if not (name := os.environ.get("AWS_PROFILE")):
        return {}
    profile, options = _read_profile(name), dict[str, str]()
    if not _is_set("AWS_ACCESS_KEY_ID"):
        if source := next((source for source in _KEY_SOURCES if source in profile), None):
            raise ValueError(
                f"AWS_PROFILE {name!r} gets its keys through {source}, which Shardwell cannot do. "
                "Name a profile that holds keys, or unset AWS_PROFILE and give the shard a role"
            )
        options |= {key: profile[key] for key in _KEYS if key in profile}
    if "region" in profile and not _is_set("AWS_REGION", "AWS_DEFAULT_REGION"):
        options["region"] = profile["region"]
    if "endpoint_url" in profile and not _is_set("AWS_ENDPOINT_URL", "AWS_ENDPOINT"):
        options["endpoint"] = profile["endpoint_url"]
    return options


def _read_profile(name: str) -> dict[str, str]:
    config_path = os.environ.get("AWS_CONFIG_FILE", "~/.aws/config")
    credentials_path = os.environ.get("AWS_SHARED_CREDENTIALS_FILE", "~/.aws/credentials")
    sections = [
        _read_section(config_path, name if name == "default" else f"profile {name}"),
        _read_section(credentials_path, name),
    ]
    if sections == [None, None]:
        raise ValueError(
            f"AWS_PROFILE names {name!r}, which is neither in {config_path} nor {credentials_path}"
        )
    return {key: value for section in sections for key, value in (section or {}).items()}


def _read_section(path: str, section: str) -> dict[str, str] | None:
    parser = configparser.RawConfigParser()
    try:
        parser.read(expand_home(path))
    except (configparser.Error, UnicodeError):  # its message could quote a secret key
        raise ValueError(f"{path}, which AWS_PROFILE needs, is not an INI file") from None
    return dict(parser[section]) if parser.has_section(section) else None


def _is_set(*variables: str) -> bool:
    return any(map(os.environ.get, variables))
