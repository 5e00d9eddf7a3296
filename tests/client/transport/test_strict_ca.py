"""The advice for certificates that fail the strict checks of Python 3.13, and whether it works."""

import re
import ssl
import subprocess

import httpx
import pytest

import shardwell as sw
from shardwell.transport.connection_pool import DirectTransport
from support import needs
from support.errors import raises_code
from support.shards import ROOT, Shards

NEW_KEY = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes"


def strict_trust(ca):
    trust = ssl.create_default_context(cafile=ca)
    trust.verify_flags |= ssl.VERIFY_X509_STRICT
    return trust


@pytest.mark.slow
def test_a_plain_ca_is_told_what_it_lacks_and_the_manual_s_options_cure_it(tmp_path):
    def openssl(arguments):
        command = [needs.program("openssl"), *arguments.split()]
        subprocess.run(command, cwd=tmp_path, check=True, capture_output=True)

    def connect(ca):
        return sw.connect_sync(shards.url, transport=DirectTransport(strict_trust(tmp_path / ca)))

    (advised,) = re.findall(r"`(-addext .*?)`", (ROOT / "docs/security.md").read_text())
    openssl(f"{NEW_KEY} -subj /CN=ca -keyout ca.key -out plain.crt")
    openssl(f"req -x509 -key ca.key -subj /CN=ca -out advised.crt {advised}")
    leaf = "-addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:FALSE"
    openssl(f"{NEW_KEY} -subj /CN=shard -CA plain.crt -CAkey ca.key -keyout key -out crt {leaf}")
    flags = [f"--tls-cert={tmp_path}/crt", f"--tls-key={tmp_path}/key"]
    with (
        httpx.Client(verify=strict_trust(tmp_path / "advised.crt"), trust_env=False) as https,
        Shards(1, None, flags, https=https) as shards,
    ):
        with raises_code("untrusted", match="keyUsage") as raised:
            connect("plain.crt")
        assert "SHARDWELL_CA" not in str(raised.value)
        with connect("advised.crt") as ps:
            assert ps.tables() == {}
