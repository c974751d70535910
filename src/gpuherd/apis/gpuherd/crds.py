"""CustomResourceDefinitions, derived from the structs in this package."""

import inspect
from typing import Any

import msgspec
from msgspec import inspect as types

from gpuherd.apis.gpuherd.features import FeatureRequest, SourceReport
from gpuherd.apis.gpuherd.gpu_breaker import GpuBreaker
from gpuherd.apis.gpuherd.gpu_cordon import GpuCordon, GpuCordonSpec
from gpuherd.apis.gpuherd.gpu_history import GpuHistory
from gpuherd.apis.gpuherd.gpu_pool import GpuPool, GpuPoolSpec
from gpuherd.apis.gpuherd.gpu_preemption import GpuPreemption
from gpuherd.apis.gpuherd.gpu_quota import GpuQuota, GpuQuotaSpec
from gpuherd.apis.gpuherd.gpu_repair import NEEDS_REBOOT, NEEDS_REPLACEMENT, GpuRepair, GpuRepairSpec
from gpuherd.apis.gpuherd.herd_node import HerdNode, HerdNodeSpec
from gpuherd.apis.gpuherd.migration import DiscoveredHardware
from gpuherd.apis.gpuherd.partitions import Partitioning, PartitionLayout
from gpuherd.apis.gpuherd.vendor_names import APPLICATION_SIGNALS
from gpuherd.apis.k8s.meta import ApiObject, Condition
from gpuherd.util.quantity import Quantity

Schema = dict[str, Any]

# Only the controller and the agents read these. Checking a node's hundred labels against a schema would be a
# quarter of the API server's work on every write of its HerdNode.
_WITHOUT_SCHEMA = (DiscoveredHardware, FeatureRequest, SourceReport)

# A positive amount of memory. Stricter than a quantity, so that 500m (half a byte) is refused.
_MEMORY = {
    "x-kubernetes-int-or-string": True,
    "anyOf": [{"type": "integer"}, {"type": "string"}],
    "pattern": r"^[1-9][0-9]{0,14}$|^[1-9][0-9]{0,5}(\.[0-9]{1,3})?([KMGT]i|[kMGT])$",
    "minimum": 1,
}
_TAKEN_CONDITIONS = f"Ready|(Memory|Disk|PID)Pressure|NetworkUnavailable|{NEEDS_REBOOT}|{NEEDS_REPLACEMENT}"
_RULES: dict[type, list[Schema]] = {
    GpuPoolSpec: [
        {
            "rule": "!has(self.fractional) || !self.fractional || self.mode == 'DevicePlugin'",
            "message": "fractional needs mode DevicePlugin; in other modes, set maxShares",
        },
        {
            "rule": "!has(self.faultEffect) || self.faultEffect != 'NoExecute' || "
            "(self.onFault in ['Evict', 'Repair'] && self.mode in ['DRA', 'Auto'])",
            "message": "faultEffect NoExecute needs onFault Evict or Repair, and mode DRA or Auto",
        },
        {
            "rule": "!has(self.faultRemedies) || self.faultRemedies.all(signal, "
            f"self.faultRemedies[signal] == 'None' || !(signal in {list(APPLICATION_SIGNALS)}))",
            "message": "faultRemedies names an application's error, with which any pod could start a repair",
        },
        {
            "rule": "!has(self.partitioning) || !has(self.partitioning.mode) || "
            "self.partitioning.mode != 'OnDemand' || self.mode != 'DevicePlugin'",
            "message": "partitioning OnDemand is for claims, and needs mode DRA or Auto; here use Declared",
        },
        *(
            {
                "rule": f"!has(self.{name}) || !self.{name}.matches('^({_TAKEN_CONDITIONS})(=|$)')",
                "message": f"{name} must not be a condition that the kubelet sets, or that only informs",
            }
            for name in ("rebootCondition", "replacementCondition")
        ),
    ],
    Partitioning: [
        {
            "rule": "(has(self.mode) && self.mode == 'Declared') == "
            "(has(self.layouts) && size(self.layouts) > 0)",
            "message": "the mode Declared needs layouts, and no other mode has them",
        }
    ],
    PartitionLayout: [
        {
            "rule": "[has(self.mig), has(self.amdComputeMode), has(self.virtualFunctions)].exists_one(x, x)",
            "message": "a layout needs exactly one of mig, amdComputeMode and virtualFunctions",
        },
        {
            "rule": "!has(self.amdMemoryMode) || has(self.amdComputeMode)",
            "message": "amdMemoryMode needs amdComputeMode",
        },
    ],
    GpuCordonSpec: [
        {
            "rule": "self.node == oldSelf.node && self.drain == oldSelf.drain && "
            "(has(self.gpu) ? has(oldSelf.gpu) && self.gpu == oldSelf.gpu : !has(oldSelf.gpu))",
            "message": "node, gpu and drain cannot change, since tolerations count from its creation",
        }
    ],
    GpuQuotaSpec: [{"rule": "has(self.gpus) || has(self.memory)", "message": "set gpus, memory or both"}],
    GpuRepairSpec: [
        {
            "rule": "self.node == oldSelf.node && self.gpu == oldSelf.gpu && "
            "has(self.faultSince) == has(oldSelf.faultSince)",
            "message": "node, gpu and faultSince cannot change; create another GpuRepair",
        }
    ],
}
_READY = ("Ready", "string", '.status.conditions[?(@.type=="Ready")].status')
_REASON = ("Reason", "string", '.status.conditions[?(@.type=="Ready")].reason')
_AGE = ("Age", "date", ".metadata.creationTimestamp")
_MODE = ("Mode", "string", ".spec.mode")
_COLUMNS: dict[type[ApiObject], list[tuple[str, str, str]]] = {
    GpuPool: [
        _MODE,
        ("Shares", "integer", ".spec.maxShares"),
        ("Nodes", "integer", ".status.nodes"),
        ("GPUs", "integer", ".status.gpus"),
        _READY,
        _REASON,
        _AGE,
    ],
    HerdNode: [("Pool", "string", ".spec.pool"), _MODE, _READY, _REASON, _AGE],
    GpuCordon: [
        ("Node", "string", ".spec.node"),
        ("GPU", "string", ".spec.gpu"),
        ("State", "string", ".status.state"),
        ("By", "string", ".spec.by"),
        ("Reason", "string", ".spec.reason"),
        _AGE,
    ],
    GpuRepair: [
        ("Node", "string", ".spec.node"),
        ("GPU", "string", ".spec.gpu"),
        ("Fault", "string", ".status.fault.kind"),
        ("Remedy", "string", ".status.fault.remedy"),
        ("Stage", "string", ".status.stage"),
        ("Outcome", "string", ".status.outcome"),
        _AGE,
    ],
    GpuQuota: [
        ("GPUs", "string", ".spec.gpus"),
        ("GPUs used", "string", ".status.used.gpus"),
        ("Memory", "string", ".spec.memory"),
        ("Memory used", "string", ".status.used.memory"),
        ("Waiting", "integer", ".status.waitingPods"),
        _READY,
        _AGE,
    ],
    GpuHistory: [("Serial", "string", ".serial"), ("Product", "string", ".product"), _AGE],
    GpuPreemption: [
        ("Namespace", "string", ".spec.pod.namespace"),
        ("Pod", "string", ".spec.pod.name"),
        ("Node", "string", ".spec.node"),
        ("Phase", "string", ".status.phase"),
        _AGE,
    ],
    GpuBreaker: [
        ("State", "string", ".status.evict.state"),
        ("Max percent", "integer", ".spec.maxPercent"),
        ("GPUs per minute", "integer", ".spec.gpusPerMinute"),
        ("Concurrent repairs", "integer", ".spec.concurrentRepairs"),
        _AGE,
    ],
}


def crds() -> list[Schema]:
    """Returns the CustomResourceDefinitions of gpuherd's own kinds."""
    return [_crd(kind) for kind in _COLUMNS]


def _crd(kind: type[ApiObject]) -> Schema:
    group, version = kind.api_version.split("/")
    schema = _schema(types.type_info(kind))
    schema["description"] = inspect.getdoc(kind)
    schema["properties"] |= {"apiVersion": {"type": "string"}, "kind": {"type": "string"}}
    schema["properties"]["metadata"] = {"type": "object"}
    schema["required"].remove("metadata")
    if not schema["required"]:
        del schema["required"]
        if "spec" in schema["properties"]:
            schema["properties"]["spec"]["default"] = {}
    columns = [{"name": name, "type": type_, "jsonPath": path} for name, type_, path in _COLUMNS[kind]]
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{kind.plural}.{group}"},
        "spec": {
            "group": group,
            "scope": "Namespaced" if kind is GpuQuota else "Cluster",
            "names": {"kind": kind.kind, "plural": kind.plural, "categories": ["gpuherd"]},
            "versions": [
                {
                    "name": version,
                    "served": True,
                    "storage": True,
                    "subresources": {"status": {}} if "status" in schema["properties"] else {},
                    "additionalPrinterColumns": columns,
                    "schema": {"openAPIV3Schema": schema},
                }
            ],
        },
    }


def _schema(info: types.Type) -> Schema:
    """Returns a type's OpenAPI schema in the structural form that Kubernetes requires.

    That form has no references, and no union with null.
    """
    match info:
        case types.Metadata():
            given = info.extra_json_schema or {}
            return {**given, **_schema(info.type), **given}  # its keys come first, and its values win
        case types.UnionType(types=(types.LiteralType(values=values), types.BoolType())):
            # A word that YAML reads as false. Only a field with no type can take both.
            return {"x-kubernetes-preserve-unknown-fields": True, "enum": [*values, False]}
        case types.UnionType(types=(types.IntType() as number, types.StrType() as text)):
            either = {"x-kubernetes-int-or-string": True, "anyOf": [{"type": "integer"}, {"type": "string"}]}
            return either | _given(minimum=number.ge, maximum=number.le, pattern=text.pattern)
        case types.UnionType():
            (present,) = (member for member in info.types if not isinstance(member, types.NoneType))
            return _schema(present)
        case types.StructType(cls=cls) if cls in _WITHOUT_SCHEMA:
            return {"type": "object", "x-kubernetes-preserve-unknown-fields": True}
        case types.StructType():
            return _struct_schema(info)
        case types.VarTupleType(item_type=types.StructType(cls=cls)) if cls is Condition:
            keyed = {"x-kubernetes-list-type": "map", "x-kubernetes-list-map-keys": ["type"]}
            return {"type": "array", "items": _schema(info.item_type), **keyed}
        case types.VarTupleType():
            return _given(type="array", items=_schema(info.item_type), maxItems=info.max_length)
        case types.DictType():
            return _map_schema(info)
        case types.LiteralType():
            return {"type": "string", "enum": list(info.values)}
        case types.IntType():
            return _given(type="integer", format="int64", minimum=info.ge, maximum=info.le)
        case types.StrType():
            return _given(
                type="string", pattern=info.pattern, minLength=info.min_length, maxLength=info.max_length
            )
        case types.BoolType():
            return {"type": "boolean"}
        case types.DateTimeType():
            return {"type": "string", "format": "date-time"}
        case types.CustomType(cls=cls) if cls is Quantity:
            return dict(_MEMORY)
    raise TypeError(f"no CRD schema for {info}")


def _struct_schema(info: types.StructType) -> Schema:
    properties = {}
    for member in info.fields:
        properties[member.encode_name] = schema = _schema(member.type)
        # Settings show their defaults, so that `kubectl get` and validation rules see them.
        # There are thousands of HerdNodes, so they show only the main ones.
        shown = member.name in ("mode", "max_shares") or info.cls is not HerdNodeSpec
        if (
            info.cls.__name__.endswith("Spec")
            and shown
            and member.default not in (msgspec.NODEFAULT, None, "", ())
            and not isinstance(member.default, msgspec.Struct)
        ):
            schema["default"] = member.default
    required = [member.encode_name for member in info.fields if member.required]
    rules = {"x-kubernetes-validations": _RULES.get(info.cls)}
    return _given(type="object", properties=properties, required=required or None, **rules)


def _map_schema(info: types.DictType) -> Schema:
    schema = _given(
        type="object", additionalProperties=_schema(info.value_type), maxProperties=info.max_length
    )
    if isinstance(info.key_type, types.StrType) and (pattern := info.key_type.pattern):
        rule = f"self.all(key, key.matches('{pattern}'))"
        schema["x-kubernetes-validations"] = [{"rule": rule, "message": f"each key must match {pattern}"}]
    return schema


def _given(**entries: object) -> Schema:
    return {key: value for key, value in entries.items() if value is not None}
