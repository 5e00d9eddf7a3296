"""Does a kubelet's and the cluster DNS's part for admitted pods, with loopback addresses."""

import base64
import json
import re
from dataclasses import dataclass

import httpx
from pydantic import ByteSize, TypeAdapter

from support.shards import status_of, wait_for

DOMAIN = "shardwell.svc.cluster.local"
SEARCH = [DOMAIN, "svc.cluster.local", "cluster.local"]
_READY = {"status": {"phase": "Running", "conditions": [{"type": "Ready", "status": "True"}]}}


@dataclass
class Running:
    pod: dict
    address: str
    process: object = None
    is_ready: bool = False


class Kubelet:
    def __init__(self, plane, containers):
        self._plane = plane
        self._containers = containers
        self._claims = {}
        self._published = None
        self.running = {}

    def sync(self, count=None, wait=True):
        """Runs exactly the StatefulSets' pods, once all are there, or `count` pods in all."""
        if count is None:
            count = sum(each["spec"]["replicas"] for each in self._plane.objects("statefulsets"))
        pods = self._plane.pods(count)
        for name, old in list(self.running.items()):
            if name not in pods or pods[name]["metadata"]["uid"] != old.pod["metadata"]["uid"]:
                old.process.terminate()
                old.process.wait(60)
                self._containers.stop(self.running.pop(name).process)
        new = [name for name, pod in pods.items() if "subdomain" in pod["spec"]]
        new = [name for name in new if name not in self.running]
        self.running |= {name: Running(pods[name], self._containers.new_address()) for name in new}
        self._publish()
        for each in map(self.running.get, new):
            each.process = self.start(each.pod, address=each.address)
        for name in [name for name, each in self.running.items() if wait and not each.is_ready]:
            self.running[name].is_ready = True
            for kind in ("startupProbe", "readinessProbe", "livenessProbe"):
                wait_for(lambda name=name, kind=kind: self.probe(name, kind))
            patch = ["--subresource=status", "--patch", json.dumps(_READY)]
            self._plane.kubectl("-n", "shardwell", "patch", "pod", name, *patch)
        return pods

    def probe(self, name, kind):
        each = self.running[name]
        assert each.process.poll() is None, f"{name} ended"
        (container,) = each.pod["spec"]["containers"]
        get = container[kind]["httpGet"]
        (port,) = [p["containerPort"] for p in container["ports"] if p["name"] == get["port"]]
        # A kubelet sends no token and checks no certificate.
        with httpx.Client(
            verify=False, trust_env=False, timeout=container[kind]["timeoutSeconds"]
        ) as http:
            return status_of(f"{get['scheme']}://{each.address}:{port}{get['path']}", http) == 200

    def start(self, pod, command=None, mounts=(), **options):
        """The pod's container, or as `kubectl exec` another command in its surroundings."""
        spec, (container,) = pod["spec"], pod["spec"]["containers"]
        stored = {
            (each["kind"], each["metadata"]["name"]): each
            for each in self._plane.objects("configmap,secret,serviceaccount,pvc")
        }
        assert ("ServiceAccount", spec["serviceAccountName"]) in stored
        assert spec["enableServiceLinks"] is False
        assert container["securityContext"]["readOnlyRootFilesystem"]
        host, port = self._plane.url.removeprefix("https://").split(":")
        env = _environment(pod, stored) | {
            "KUBERNETES_SERVICE_HOST": host,
            "KUBERNETES_SERVICE_PORT": port,
        }
        security = spec["securityContext"]
        volumes = {each["name"]: self._volume(each, stored, spec) for each in spec["volumes"]}
        arguments = [_expand(each, env) for each in container["args"]]
        memory = container["resources"]["limits"]["memory"]
        return self._containers.start(
            command or [*self._containers.image.config["Entrypoint"], *arguments],
            env,
            [
                *mounts,
                *(
                    (volumes[each["name"]], each["mountPath"], each.get("readOnly", False))
                    for each in container["volumeMounts"]
                ),
            ],
            user=f"{security['runAsUser']}:{security['runAsGroup']}",
            memory_bytes=TypeAdapter(ByteSize).validate_python(f"{memory}B"),
            **options,
        )

    def _volume(self, volume, stored, spec):
        group = spec["securityContext"]["fsGroup"]
        if "projected" in volume:
            token = self._plane.kubectl(
                "-n", "shardwell", "create", "token", spec["serviceAccountName"]
            )
            authority = (self._plane.folder / "ca.crt").read_bytes()
            files = {
                "token": token.stdout.strip().encode(),
                "ca.crt": authority,
                "namespace": b"shardwell",
            }
            return self._containers.volume(files, group)
        if claim := volume.get("persistentVolumeClaim", {}).get("claimName"):
            uid = stored["PersistentVolumeClaim", claim]["metadata"]["uid"]
            return self._claims.setdefault(uid, self._containers.volume(group=group))
        if "emptyDir" in volume:
            return self._containers.volume(group=group)
        source = volume.get("secret") or volume["configMap"]
        key = (
            ("Secret", source["secretName"])
            if "secret" in volume
            else ("ConfigMap", source["name"])
        )
        files = {} if source.get("optional") and key not in stored else _data(stored[key])
        if files and "items" in source:
            files = {item["path"]: files[item["key"]] for item in source["items"]}
        return self._containers.volume({name: text.encode() for name, text in files.items()}, group)

    def _publish(self):
        addresses, services = [], []
        for service in self._plane.objects("services"):
            name, spec = service["metadata"]["name"], service["spec"]
            for each in self.running.values():
                pod = each.pod
                selected = spec["selector"].items() <= pod["metadata"]["labels"].items()
                if selected and spec["clusterIP"] == "None" and spec["publishNotReadyAddresses"]:
                    own = f"{pod['spec']['hostname']}.{pod['spec']['subdomain']}.{DOMAIN}"
                    addresses += [(own, each.address), (f"{name}.{DOMAIN}", each.address)]
                    services += [
                        (f"_{port['name']}._tcp.{name}.{DOMAIN}", own, port["port"])
                        for port in spec["ports"]
                    ]
        if (addresses, services) != self._published:
            self._containers.publish(addresses, services)
            self._published = addresses, services


def _data(stored):
    if stored["kind"] == "ConfigMap":
        return stored["data"]
    return {name: base64.b64decode(value).decode() for name, value in stored["data"].items()}


def _expand(text, env):
    return re.sub(r"\$\((\w+)\)", lambda match: env[match[1]], text)


def _environment(pod, stored):
    (container,), env = pod["spec"]["containers"], {}
    for source in container.get("envFrom", ()):
        ((kind, reference),) = source.items()
        env |= _data(stored["Secret" if kind == "secretRef" else "ConfigMap", reference["name"]])
    fields = {
        f"metadata.{part}['{key}']": value
        for part in ("labels", "annotations")
        for key, value in pod["metadata"].get(part, {}).items()
    }
    fields["metadata.namespace"] = pod["metadata"]["namespace"]
    for variable in container.get("env", ()):
        if "valueFrom" in variable:
            env[variable["name"]] = fields[variable["valueFrom"]["fieldRef"]["fieldPath"]]
        else:
            env[variable["name"]] = _expand(variable.get("value", ""), env)
    return env
