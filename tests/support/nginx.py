"""A real nginx on loopback, with a port for each way of standing in front of a shard."""

from contextlib import contextmanager

from support import needs
from support.shards import free_ports, running, status_of, wait_for


@contextmanager
def nginx(folder, upstream, settings):
    """`settings` maps a name to a server's directives. It gives each one's URL."""
    ports = dict(zip(settings, free_ports(len(settings)), strict=True))
    temporary = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    lines = ["daemon off; master_process off; pid pid; error_log stderr; events {}"]
    lines += ["http { access_log off;", *(f"{each}_temp_path {each};" for each in temporary)]
    for name, port in ports.items():
        lines += [f"server {{ listen 127.0.0.1:{port}; {settings[name]}"]
        lines += [f"location / {{ proxy_pass {upstream}; }} }}"]
    (folder / "nginx.conf").write_text("\n".join([*lines, "}"]))
    command = [needs.program("nginx"), "-e", "stderr", "-p", folder, "-c", "nginx.conf"]
    urls = {name: f"http://127.0.0.1:{port}" for name, port in ports.items()}
    with running(command, folder / "nginx.log") as process:
        wait_for(lambda: process.poll() is not None or all(map(status_of, urls.values())))
        assert process.poll() is None, (folder / "nginx.log").read_text()
        yield urls
