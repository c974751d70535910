"""The objects that the old stacks leave in a cluster."""

import base64
import gzip
import json
from typing import NamedTuple

HOOK = "kind: Job\nspec: {template: {spec: {containers: [{command: [nfd-master], args: [-prune]}]}}}"


def workload(kind, name, namespace, *containers, release=None, **spec):
    labels, metadata = {"app": name}, {"name": name, "namespace": namespace}
    if release:
        metadata["annotations"] = {
            "meta.helm.sh/release-name": release,
            "meta.helm.sh/release-namespace": namespace,
        }
    template = {"metadata": {"labels": labels}, "spec": {"containers": list(containers), **spec}}
    return {
        "apiVersion": "apps/v1",
        "kind": kind,
        "metadata": metadata,
        "spec": {"selector": {"matchLabels": labels}, "template": template},
    }


def plain_object(kind, name, namespace, **fields):
    return {"apiVersion": "v1", "kind": kind, "metadata": {"name": name, "namespace": namespace}, **fields}


def variables(**values):
    return [{"name": name, "value": value} for name, value in values.items()]


def mounting(config_map, folder):
    """What a container, and what its pod, needs for that."""
    return (
        {"volumeMounts": [{"name": config_map, "mountPath": folder}]},
        {"volumes": [{"name": config_map, "configMap": {"name": config_map}}]},
    )


def helm_release(name, namespace, chart, *, prunes, subchart="node-feature-discovery"):
    folder = chart if chart == subchart else f"{chart}/charts/{subchart}"
    hook = {"path": f"{folder}/templates/post-delete-job.yaml", "manifest": HOOK, "events": ["post-delete"]}
    hooks = [hook] if prunes else None
    release = {
        "name": name,
        "namespace": namespace,
        "chart": {"metadata": {"name": chart, "version": "1.2.3"}},
    }
    packed = base64.b64encode(gzip.compress(json.dumps(release | {"hooks": hooks}).encode()))
    secret = plain_object("Secret", f"sh.helm.release.v1.{name}.v1", namespace)
    secret["metadata"]["labels"] = {"owner": "helm", "name": name, "status": "deployed"}
    return secret | {"data": {"release": base64.b64encode(packed).decode()}}


class HamiParts(NamedTuple):
    plugin: dict
    volumes: list
    config_maps: dict
    scheduler: list


def hami_parts(settings=None, nodes=(), flags=()):
    """HAMi's containers and ConfigMaps, laid out as its chart does."""
    plugin = {
        "name": "device-plugin",
        "command": ["nvidia-device-plugin"],
        "args": ["--config-file=/device-config.yaml", "--mig-strategy=none"],
        "env": variables(HOOK_PATH="/usr/local"),
        "volumeMounts": [
            {"name": "by-node", "mountPath": "/config"},
            {"name": "devices", "mountPath": "/device-config.yaml", "subPath": "device-config.yaml"},
        ],
    }
    config_maps = {
        "by-node": {"config.json": json.dumps({"nodeconfig": list(nodes)})},
        "devices": {"device-config.yaml": json.dumps({"nvidia": settings or {}})},
    }
    extender = {
        "name": "vgpu-scheduler-extender",
        "image": "example.com/hami",
        "command": ["scheduler", *flags],
    }
    scheduler = [{"name": "kube-scheduler", "image": "example.com/kube-scheduler:v1.34.3"}, extender]
    volumes = [{"name": name, "configMap": {"name": name}} for name in config_maps]
    return HamiParts(plugin, volumes, config_maps, scheduler)


def hami_register(uuids, count=10, mebibytes=40960):
    usual = {"count": count, "devmem": mebibytes, "devcore": 100, "mode": "hami-core", "health": True}
    return json.dumps([{"id": uuid, **usual} for uuid in uuids])
