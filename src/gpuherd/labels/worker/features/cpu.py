"""The features `cpu.*`."""

import platform
from collections.abc import Iterable
from pathlib import Path

from gpuherd.apis.gpuherd.features import Element, Features
from gpuherd.labels.worker.features import cpuid
from gpuherd.labels.worker.features.reader import FeatureReader, flag

_CPUS = "/sys/devices/system/cpu"
_VENDORS = {"GenuineIntel": "Intel", "AuthenticAMD": "AMD", "HygonGenuine": "Hygon", "CentaurHauls": "VIA"}
_IMPLEMENTERS = (
    "41:ARM 42:Broadcom 43:Cavium 44:DEC 46:Fujitsu 49:Infineon 4d:Motorola 4e:NVIDIA 50:AMCC 51:Qualcomm "
    "56:Marvell 69:Intel c0:Ampere"
)
# For where CPUID cannot be run: the kernel's names, and NFD's where they differ.
_KERNEL_NAMES = (
    "fpu:X87 cx8:CMPXCHG8 sep:SYSEE cmov mmx fxsr sse sse:FXSROPT sse2 pni:SSE3 pclmulqdq:CLMUL vmx ssse3 "
    "cx16 sse4_1:SSE4 sse4_2:SSE42 movbe popcnt aes:AESNI xsave xsave:OSXSAVE f16c rdrand hypervisor "
    "fma:FMA3 avx avx2 sgx sgx_lc:SGXLC bmi1 bmi2 hle erms rtm mpx rdseed adx sha_ni:SHA avx512f avx512dq "
    "avx512ifma avx512pf avx512er avx512cd avx512bw avx512vl avx512vbmi avx512_vbmi2 avx512_vnni "
    "avx512_bitalg avx512_vpopcntdq avx512_vp2intersect avx512_fp16 avx512_bf16 avx_vnni amx_bf16 amx_tile "
    "amx_int8 waitpkg gfni vaes vpclmulqdq tme cldemote movdiri movdir64b enqcmd fsrm md_clear:MD_CLEAR "
    "serialize tsxldtrk pconfig ibt:CETIBT ibpb stibp flush_l1d:FLUSH_L1D arch_capabilities:IA32_ARCH_CAP "
    "ssbd:SPEC_CTRL_SSBD xsaveopt xsavec xgetbv1 xsaves lahf_lm:LAHF svm abm:LZCNT sse4a ibs topoext:TOPEXT "
    "xop fma4 syscall nx mmxext rdtscp clzero rdpru wbnoinvd cppc sme sev sev_es:SEV_ES sev_snp:SEV_SNP "
    "tdx_guest:TDX_GUEST"
)
_LEVELS = (
    "CMOV CMPXCHG8 X87 FXSR MMX SSE SSE2",
    "CX16 LAHF POPCNT SSE3 SSE4 SSE42 SSSE3",
    "AVX AVX2 BMI1 BMI2 F16C FMA3 LZCNT MOVBE OSXSAVE",
    "AVX512F AVX512BW AVX512CD AVX512DQ AVX512VL",
)
_RDT = {"cqm_llc": "RDTMON", "cqm_occup_llc": "RDTCMT", "cqm_mbm_total": "RDTMBM", "cat_l3": "RDTL3CA"} | {
    "cat_l2": "RDTL2CA",
    "mba": "RDTMBA",
}
# A parameter of a module, the feature that it turns on, and where the misc cgroup has one, its count.
_CONFIDENTIAL = (
    ("kvm_intel/parameters/tdx", "tdx.enabled", "tdx.total_keys"),
    ("kvm_amd/parameters/sev", "sev.enabled", "sev.asids"),
    ("kvm_amd/parameters/sev_es", "sev.es.enabled", "sev.encrypted_state_ids"),
    ("kvm_amd/parameters/sev_snp", "sev.snp.enabled", ""),
)


def read(files: FeatureReader) -> Features:
    info = _first_cpu(files.essential("/proc/cpuinfo"))
    kernel_flags = set(info.get("flags", "").split())
    instruction = _native_cpuid() if kernel_flags and _is_this_processor(info) else None
    topology = _topology(files)
    flags = {name.upper() for name in info.get("Features", "").split()}  # arm64, where they are the HWCAPs
    if kernel_flags:
        flags = (
            cpuid.flags(instruction, {"AVX", "AVX512F"} & _translated(kernel_flags))
            if instruction
            else _translated(kernel_flags)
        )
        flags |= set(_derived(flags, info, topology))
    attributes = {
        "cpu.model": _model(info, flags, instruction),
        "cpu.cstate": _cstate(files),
        "cpu.pstate": _pstate(files),
        "cpu.rdt": _rdt(files, kernel_flags),
        "cpu.security": _security(files, flags, instruction),
        "cpu.sst": _speed_select(files, instruction),
        "cpu.topology": topology,
        "cpu.coprocessor": {},
    }
    version = cpuid.avx10_version(instruction) if instruction and "AVX10" in flags else 0
    attributes["cpu.cpuid"] = {"AVX10_VERSION": str(version)} if version else {}
    return Features({"cpu.cpuid": tuple(sorted(flags))}, attributes)


def _first_cpu(text: str) -> Element:
    pairs = (line.partition(":") for line in text.partition("\n\n")[0].splitlines())
    return {key.strip(): value.strip() for key, _, value in pairs}


def _native_cpuid() -> cpuid.Cpuid | None:
    """Returns a function that runs CPUID, or None where this process may not map executable memory."""
    try:
        return cpuid.native()
    except OSError:
        return None


def _is_this_processor(info: Element) -> bool:
    """Returns whether `info` describes the x86 processor that runs this code, so that CPUID applies."""
    if (platform.system(), platform.machine()) != ("Linux", "x86_64"):
        return False
    own = _first_cpu(Path("/proc/cpuinfo").read_text())
    return all(own.get(key) == info.get(key) for key in ("model name", "flags"))


def _translated(kernel_flags: set[str]) -> set[str]:
    """Returns NFD's names for the flags of /proc/cpuinfo."""
    pairs = (pair.partition(":") for pair in _KERNEL_NAMES.split())
    return {ours or name.upper().replace("_", "") for name, _, ours in pairs if name in kernel_flags}


def _derived(flags: set[str], info: Element, topology: Element) -> Iterable[str]:
    for level, needed in enumerate(_LEVELS, 1):
        if not flags.issuperset(needed.split()):
            break
        yield f"X86_64_V{level}"
    if topology.get("hardware_multithreading") == "true":
        yield "HTT"
    vendor = _VENDORS.get(info.get("vendor_id", ""))
    numbers = (info.get("cpu family", ""), info.get("model", ""))
    family, model = (int(number) if number.isdecimal() else 0 for number in numbers)
    slow = (
        (family == 6 and model < 60) if vendor == "Intel" else vendor == "AMD" and (family, model) < (23, 49)
    )
    if slow and "AVX" in flags:
        yield "AVXSLOW"
    if vendor == "AMD" and (family < 0x19 or (family == 0x1A and (model <= 0x4F or 0x60 <= model <= 0x7F))):
        yield from ("TSA_L1_NO", "TSA_SQ_NO")


def _model(info: Element, flags: set[str], instruction: cpuid.Cpuid | None) -> Element:
    if "Features" in info:
        return _arm_model(info)
    if not info:
        return {}
    hypervisor = (
        "none" if "HYPERVISOR" not in flags else cpuid.hypervisor(instruction) if instruction else "unknown"
    )
    vendor = _VENDORS.get(info.get("vendor_id", ""), "VendorUnknown")
    return {
        "vendor_id": vendor,
        "family": info.get("cpu family", "0"),
        "id": info.get("model", "0"),
        "hypervisor": hypervisor,
    }


def _arm_model(info: Element) -> Element:
    """Returns `cpu.model` from the fields of the register MIDR, whose architecture field is always 15."""
    fields = (info.get(f"CPU {name}", "0") for name in ("implementer", "variant", "part"))
    implementer, variant, part = (int(field, 16) for field in fields)
    vendors = dict(pair.split(":") for pair in _IMPLEMENTERS.split())
    return {
        "vendor_id": vendors.get(f"{implementer:x}", "VendorUnknown"),
        "family": str(variant << 4 | 15),
        "id": str(part << 4 | int(info.get("CPU revision", "0"))),
        "hypervisor": "none",
    }


def _topology(files: FeatureReader) -> Element:
    """Returns `cpu.topology`. An offline CPU has no topology, and is left out."""
    directories = (f"{_CPUS}/{name}/topology" for name in files.names(_CPUS, r"cpu\d+"))
    topologies = [
        files.values(directory, ("thread_siblings_list", "physical_package_id")) for directory in directories
    ]
    if not (online := [cpu for cpu in topologies if len(cpu) == 2]):
        return {}
    return {
        "hardware_multithreading": flag(any(not cpu["thread_siblings_list"].isdecimal() for cpu in online)),
        "socket_count": str(len({cpu["physical_package_id"] for cpu in online})),
    }


def _cstate(files: FeatureReader) -> Element:
    deepest = files.number("/sys/module/intel_idle/parameters/max_cstate")
    if files.text(f"{_CPUS}/cpuidle/current_driver") != "intel_idle" or deepest is None:
        return {}
    return {"enabled": flag(deepest > 0)}


def _pstate(files: FeatureReader) -> Element:
    driver = files.values(f"{_CPUS}/intel_pstate", ("status", "no_turbo"))
    if (status := driver.get("status", "off")) == "off":
        return {}
    attributes = {"status": status} | (
        {"turbo": flag(driver["no_turbo"] == "0")} if "no_turbo" in driver else {}
    )
    policies = (f"{_CPUS}/cpufreq/{name}" for name in files.names(f"{_CPUS}/cpufreq", r"policy\d+"))
    governors = {
        files.text(f"{policy}/scaling_governor")
        for policy in policies
        if files.text(f"{policy}/affected_cpus")
    }
    if status == "active" and len(governors) == 1 and (governor := governors.pop()):
        attributes["scaling_governor"] = governor
    return attributes


def _rdt(files: FeatureReader, kernel_flags: set[str]) -> Element:
    attributes = {name: "true" for kernel_name, name in _RDT.items() if kernel_name in kernel_flags}
    if "RDTL3CA" in attributes and (classes := files.number("/sys/fs/resctrl/info/L3/num_closids")):
        attributes["RDTL3CA_NUM_CLOSID"] = str(classes - 1)  # the first class is the default for all tasks
    return attributes


def _security(files: FeatureReader, flags: set[str], instruction: cpuid.Cpuid | None) -> Element:
    attributes = {"tdx.protected": "true"} if "TDX_GUEST" in flags else {}
    if instruction and "SGX" in flags and (size := cpuid.enclave_bytes(instruction)):
        attributes |= {"sgx.enabled": "true", "sgx.epc": str(size)}
    counts = files.table("/sys/fs/cgroup/misc.capacity") or files.table("/sys/fs/cgroup/misc/misc.capacity")
    for parameter, switch, count in _CONFIDENTIAL:
        if files.text(f"/sys/module/{parameter}") in ("Y", "1"):
            attributes[switch] = "true"
            if count and (number := counts.get(parameter.rpartition("/")[2])):
                attributes[count] = number
    return attributes


def _speed_select(files: FeatureReader, instruction: cpuid.Cpuid | None) -> Element:
    """Returns `cpu.sst`. With Speed Select, some cores have a higher base frequency than the processor."""
    nominal = cpuid.base_megahertz(instruction) if instruction else 0
    bases = (files.number(f"{_CPUS}/{name}/cpufreq/base_frequency") for name in files.names(_CPUS, r"cpu\d+"))
    return {"bf.enabled": "true"} if nominal and any((base or 0) // 1000 > nominal for base in bases) else {}
