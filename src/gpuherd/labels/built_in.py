"""The labels that NFD gives for each source's features, without their prefix."""

from collections.abc import Callable, Iterable, Iterator

from gpuherd.apis.gpuherd.features import Element, Features
from gpuherd.apis.gpuherd.label_settings import PciSettings, SourceSettings, UsbSettings
from gpuherd.apis.k8s.label_values import as_value

_Labels = Iterator[tuple[str, str]]
_TRUE = "true"
_COUNTS = (
    "sgx.epc",
    "tdx.total_keys",
    "sev.asids",
    "sev.encrypted_state_ids",
)  # meant for extended resources
_RELEASE = ("ID", "VERSION_ID", "VERSION_ID.major", "VERSION_ID.minor", "OSTREE_VERSION")


def built_in_labels(source: str, features: Features, settings: SourceSettings) -> dict[str, str]:
    """Returns NFD's labels for the features of one source, such as `cpu`."""
    return {f"{source}-{key}": as_value(value) for key, value in _LABELLERS[source](features, settings)}


def _mirrored(features: Features, feature: str, prefix: str, only: Iterable[str] | None = None) -> _Labels:
    """Yields a label for each attribute of `feature`, or for each attribute in `only`."""
    attributes = features.attributes.get(feature, {})
    keys = attributes if only is None else only
    return ((prefix + key, attributes[key]) for key in keys if key in attributes)


def _if_true(features: Features, feature: str, attribute: str, label: str) -> _Labels:
    if features.attributes.get(feature, {}).get(attribute) == _TRUE:
        yield label, _TRUE


def _if_any(features: Features, feature: str, test: Callable[[Element], object], label: str) -> _Labels:
    if any(map(test, features.instances.get(feature, ()))):
        yield label, _TRUE


def _cpu(features: Features, settings: SourceSettings) -> _Labels:
    only, never = settings.cpu.cpuid.attribute_whitelist, settings.cpu.cpuid.attribute_blacklist
    for flag in features.flags.get("cpu.cpuid", ()):
        wanted = flag in only if only else flag not in never
        if wanted:
            yield f"cpuid.{flag}", _TRUE
    for name in ("cpuid", "model", "cstate", "pstate"):
        yield from _mirrored(features, f"cpu.{name}", f"{name}.")
    switches = [key for key in features.attributes.get("cpu.security", ()) if key not in _COUNTS]
    yield from _mirrored(features, "cpu.security", "security.", switches)
    yield from _mirrored(features, "cpu.sst", "power.sst_")
    yield from _mirrored(features, "cpu.topology", "", ["hardware_multithreading"])


def _kernel(features: Features, settings: SourceSettings) -> _Labels:
    yield from _mirrored(features, "kernel.version", "version.")
    for key, value in _mirrored(features, "kernel.config", "config.", settings.kernel.config_opts):
        yield key, _TRUE if value in ("y", "m") else value
    yield from _if_true(features, "kernel.selinux", "enabled", "selinux.enabled")


def _memory(features: Features, _: SourceSettings) -> _Labels:
    yield from _if_true(features, "memory.numa", "is_numa", "numa")
    yield from _if_true(features, "memory.swap", "enabled", "swap")
    yield from _if_any(features, "memory.nv", bool, "nv.present")
    yield from _if_any(features, "memory.nv", lambda device: device.get("devtype") == "nd_dax", "nv.dax")


def _network(features: Features, _: SourceSettings) -> _Labels:
    for device in features.instances.get("network.device", ()):
        for attribute, label in (("sriov_totalvfs", "capable"), ("sriov_numvfs", "configured")):
            if device.get(attribute, "").lstrip("0").isdecimal():
                yield f"sriov.{label}", _TRUE


def _storage(features: Features, _: SourceSettings) -> _Labels:
    return _if_any(
        features, "storage.block", lambda device: device.get("rotational") == "0", "nonrotationaldisk"
    )


def _system(features: Features, _: SourceSettings) -> _Labels:
    return _mirrored(features, "system.osrelease", "os_release.", _RELEASE)


def _pci(features: Features, settings: SourceSettings) -> _Labels:
    fields = ("class", "vendor", "device", "subsystem_vendor", "subsystem_device")
    for name, device in _named(features.instances.get("pci.device", ()), settings.pci, PciSettings(), fields):
        yield f"{name}.present", _TRUE
        if "sriov_totalvfs" in device:
            yield f"{name}.sriov.capable", _TRUE


def _usb(features: Features, settings: SourceSettings) -> _Labels:
    fields = ("class", "vendor", "device", "serial")
    for name, _ in _named(features.instances.get("usb.device", ()), settings.usb, UsbSettings(), fields):
        yield f"{as_value(name, 51)}.present", _TRUE


def _named(
    devices: Iterable[Element],
    chosen: PciSettings | UsbSettings,
    usual: PciSettings | UsbSettings,
    order: tuple[str, ...],
) -> Iterator[tuple[str, Element]]:
    """Yields each device of a whitelisted class, with its name in labels.

    The name's fields always come in `order`, whatever their order in the settings.
    """
    fields = [field for field in order if field in chosen.device_label_fields] or usual.device_label_fields
    classes = tuple(map(str.lower, chosen.device_class_whitelist))
    for device in (device for device in devices if device.get("class", "").startswith(classes)):
        yield "_".join(device.get(field, "") for field in fields), device


def _fake(_: Features, __: SourceSettings) -> _Labels:
    return ((f"fakefeature{number}", _TRUE) for number in (1, 2, 3))


_LABELLERS: dict[str, Callable[[Features, SourceSettings], _Labels]] = {
    "cpu": _cpu,
    "kernel": _kernel,
    "memory": _memory,
    "network": _network,
    "pci": _pci,
    "storage": _storage,
    "system": _system,
    "usb": _usb,
    "fake": _fake,
}
