"""`why` against Kubernetes' allocator library: `python -m tests.support.compare_allocators FOLDER [CASES]`.

docs/development.md describes the programs that FOLDER holds.
"""

import json
import subprocess
import sys
from collections import Counter
from pathlib import Path

from gpuherd.apis.k8s.versions import KubeVersion
from gpuherd.scheduler_sim.reasons import ReasonCode
from tests.support.builders import dra
from tests.support.cluster.generated_cases import Case

GATES = ("DRAConsumableCapacity", "DRADeviceTaints", "DRAPartitionableDevices", "DRADeviceBindingConditions")


def question(case, gates):
    """The library knows only claims, as the API server would have stored them."""
    of = {}
    for one in case.objects:
        of.setdefault(one["kind"], []).append(one)
    sources = {one["metadata"]["name"]: one for one in of.get("ResourceClaim", [])}
    sources |= {one["metadata"]["name"]: one["spec"] for one in of.get("ResourceClaimTemplate", [])}
    wanted = [sources[entry["name"]] for entry in case.pod["spec"]["resourceClaims"]]
    claims = json.loads(json.dumps([one for one in wanted if "status" not in one]))
    for request in (request for claim in claims for request in claim["spec"]["devices"]["requests"]):
        for one in request.get("firstAvailable") or [request["exactly"]]:
            if one.setdefault("allocationMode", "ExactCount") == "ExactCount":
                one.setdefault("count", 1)
            for toleration in one.get("tolerations", ()):
                toleration.setdefault("operator", "Equal")
    return {
        "gates": gates,
        "nodes": of["Node"],
        "slices": of["ResourceSlice"],
        "classes": of["DeviceClass"],
        "allocated": [one for one in sources.values() if "status" in one],
        "claims": claims,
    }


def possible_answers(solution, node):
    """More than one where `why` says that the order of the pools decides."""
    if solution.device_requests.problems:
        return {"error"}
    outcome = solution.node_results[node]
    if outcome.unknown:  # `why` gives no verdict then
        return {"allocated", "refused", "error", "panic"}
    crashes = outcome.abort and outcome.abort.problem.code == ReasonCode.SCHEDULER_DEFECT
    possible = {
        "allocated": outcome.may_fit,
        "refused": outcome.refused,
        "panic" if crashes else "error": outcome.abort,
    }
    return {answer for answer, holds in possible.items() if holds}


def compare(program, wanted):
    version, totals, seed = KubeVersion.parse(program.name), Counter(), 0
    with subprocess.Popen([program], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as library:
        while totals["cases"] < wanted:
            seed += 1
            case = Case(seed, gated := seed % 8 != 0, version)
            if case.features & {"taint rule", "extended resource"}:  # the scheduler's, not the library's
                continue
            gates = dict.fromkeys(GATES, gated) | {"DRAListTypeAttributes": "list attribute" in case.features}
            print(json.dumps(question(case, gates)), file=library.stdin, flush=True)
            answers = json.loads(library.stdout.readline())
            objects = [*case.objects, case.pod]
            solver = dra.solver_of(objects, program.name, **gates)
            solution = solver.simulate(solver.cluster.pods[f"default/{case.name}"])
            if solution.deallocated_claims:
                continue
            expected = {node: possible_answers(solution, node) for node in answers}
            if all(answer.partition(":")[0] in expected[node] for node, answer in answers.items()):
                verdict = dra.ask(objects, f"pod/{case.name}", version=program.name, **gates).schedulable
                totals[{True: "placed", False: "refused", None: "undecided"}[verdict]] += 1
            else:
                totals["wrong"] += 1
                print(f"{program.name}, seed {seed}: expected {expected}, got {answers}")
            totals["cases"] += 1
    return totals


def main(folder, cases="3000"):
    results = {program.name: compare(program, int(cases)) for program in sorted(Path(folder).iterdir())}
    for version, totals in results.items():
        names = ("cases", "placed", "refused", "undecided", "wrong")
        print(f"{version}: " + ", ".join(f"{totals[name]} {name}" for name in names))
    return not results or any(totals["wrong"] for totals in results.values())


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
