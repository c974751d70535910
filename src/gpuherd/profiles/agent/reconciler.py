"""Brings the node's kubelet in line with its PerformanceProfile, once the controller approves."""

import asyncio
import logging
from collections.abc import Callable
from typing import NamedTuple

from gpuherd.apis.gpuherd.herd_node import HerdNode
from gpuherd.apis.gpuherd.rollout import DesiredProfile, NodeProfileStatus, ProfileState, profile_digest
from gpuherd.cpu_driver.agent.driver import CpuDriver
from gpuherd.dra.agent.server import plugin_dir
from gpuherd.host.cpus import read_host_info
from gpuherd.host.files import HostFiles
from gpuherd.host.info import HostInfo
from gpuherd.kube.client import Client
from gpuherd.kubelet.api import KubeletApi
from gpuherd.kubelet.sockets import CallGate
from gpuherd.node_state.checkpoint import CheckpointStore
from gpuherd.node_state.options import AgentOptions
from gpuherd.profiles.agent.kubelet_process import KubeletProcess
from gpuherd.profiles.agent.kubelet_restart import (
    FORMAT_VERSION,
    ChangeOutcome,
    KubeletConfigChange,
    KubeletRestarter,
    RestartOptions,
)
from gpuherd.profiles.agent.kubelet_settings import DropIn, KubeletSettings, as_text
from gpuherd.profiles.kernel import check_processor, unmet_requirements
from gpuherd.profiles.kubelet_checks import (
    differences,
    merge_configs,
    outdated_checkpoints,
    overrides,
    validate_kubelet_config,
)
from gpuherd.profiles.kubelet_config import drop_in, managers_are_off
from gpuherd.profiles.kubelet_overrides import Settings
from gpuherd.profiles.parse import Profile, read_profile
from gpuherd.util.cpuset import format_cpus, parse_cpus
from gpuherd.util.digest import digest
from gpuherd.util.errors import HerdError, InputError
from gpuherd.util.tasks import wait_for_event
from gpuherd.util.text import abbreviate, pluralize

log = logging.getLogger(__name__)

_WHILE_CHANGING = 0.5  # seconds between passes
_MAX_TEXT = 1000
_NO_DROP_IN_DIR = (
    "the kubelet has no drop-in directory; create one, and start the kubelet with --config-dir=/DIRECTORY, "
    "or name the one that your distribution gives it in the chart's performanceProfiles.kubeletConfigDir"
)


class _PassResult(NamedTuple):
    """The result of one pass: the state and message to report, and the hash of the kubelet change."""

    state: ProfileState
    message: str = ""
    change: str = ""


class _Kubelet(NamedTuple):
    process: KubeletProcess
    file: DropIn
    running: Settings


class ProfileReconciler:
    """Applies the node's profile, runs the CPU driver, and keeps `status` for the agent's report.

    Each pass starts from the disk and the kubelet, so a restart of the agent is no special case.
    """

    def __init__(
        self,
        options: AgentOptions,
        client: Client,
        api: KubeletApi,
        checkpoint: CheckpointStore,
        gate: CallGate,
        on_change: Callable[[], None],
    ) -> None:
        self.status: NodeProfileStatus | None = None
        self._wake = asyncio.Event()
        self.cpus = CpuDriver(options, client, checkpoint, gate, self._wake.set)
        self._options = options
        self._checkpoint = checkpoint
        self._kubelet = KubeletSettings(
            api, options.root, options.device_plugin_dir, options.kubelet_config_dir
        )
        restart = RestartOptions(
            options.kubelet_unit, options.kubelet_restart_command or "", options.kubelet_timeout
        )
        self._files = KubeletRestarter(
            plugin_dir(options.kubelet_dir) / "profile", options.kubelet_dir, restart
        )
        self._on_change = on_change
        self._desired: DesiredProfile | None = None
        self._has_spec = False
        self._obstacle = ""
        self._altered = False
        self._unmet_requirements: tuple[str, ...] = ()

    def sync(self, node: HerdNode, obstacle: str) -> None:
        """Takes the desired profile from the HerdNode. `obstacle`, if set, says why no CPU may be offered."""
        # Keep the last report until the first pass, so that a restart of the agent writes nothing.
        if not self._has_spec:
            self.status = node.status.profile
            self._altered = bool(self.status and self.status.altered)
        if (node.spec.profile, obstacle, True) != (self._desired, self._obstacle, self._has_spec):
            self._desired, self._obstacle, self._has_spec = node.spec.profile, obstacle, True
            self._wake.set()

    async def run(self) -> None:
        self.cpus.claims.recover_from_kubelet()
        try:
            while True:
                desired, has_spec = self._desired, self._has_spec
                try:
                    if not (result := await self._continue_change()):
                        await self.cpus.sync(None, None)  # pinning does not wait for the API server
                        result = await self._inspect(desired) if has_spec else None
                except InputError as error:
                    result = _PassResult("Refused", str(error))
                except (HerdError, OSError) as error:
                    result = _PassResult("Unknown", str(error))
                if result and has_spec:
                    self._set_status(desired, result)
                changing = result and result.state == "Applying"
                await wait_for_event(self._wake, _WHILE_CHANGING if changing else self._options.scan_interval)
        finally:
            self.cpus.close()

    def _set_status(self, desired: DesiredProfile | None, result: _PassResult) -> None:
        offered, before = self.cpus.offered, self.status
        if (
            result.state == "Unknown"
            and before
            and (before.state, before.about) == ("Failed", profile_digest(desired))
        ):
            # Stay Failed, or the roll-out would go on.
            result = _PassResult(before.state, before.message, before.change)
        status = NodeProfileStatus(
            digest(desired),
            profile_digest(desired),
            result.state,
            result.message[:_MAX_TEXT],
            result.change,
            self._altered,
            before.cpus if before and offered is None else format_cpus(cpu.id for cpu in offered or ()),
            len(self.cpus.claims.prepared),
            self._unmet_requirements,
        )
        self.status = status if desired or self._altered or result.state == "Applying" else None
        if self.status and not (before and (before.state, before.message) == (status.state, status.message)):
            log.info("profile: %s", ": ".join(filter(None, (status.state, status.message))))
        self._on_change()

    async def _continue_change(self) -> _PassResult | None:
        """Advances a change that is under way, even if the desired profile has changed since.

        Returns None if no change is under way.
        """
        change = self._files.last
        if not change or self._files.outcome is ChangeOutcome.KEPT:
            return None
        kubelet = self._kubelet.process()
        if self._files.outcome:
            back = "the old settings are restored, and the kubelet has yet to come back"
            return None if kubelet else _PassResult("Applying", f"{self._files.reason}; {back}", change.id)
        try:
            await self._files.keep_helper_running()
            if kubelet and kubelet.start != change.kubelet and self._files.awaits_verdict:
                wanted = DropIn(change.drop_in, change.new).settings
                keys = differences(wanted, await self._running(kubelet))
                self._files.decide("undo" if keys else "keep", _overridden(keys) if keys else "")
        except HerdError as error:
            return _PassResult("Applying", str(error), change.id)
        return _PassResult("Applying", "restarting the kubelet", change.id)

    async def _inspect(self, desired: DesiredProfile | None) -> _PassResult:
        """Compares the kubelet with the desired profile, and begins a change once the node is drained."""
        if not (process := self._kubelet.process()):
            return _PassResult("Unknown", "no kubelet is running")
        file = self._kubelet.drop_in(process)
        self._altered, self._unmet_requirements = bool(file.text), ()
        if not ((desired and desired.name) or file.text):
            self._files.clear()
            await self.cpus.sync(False, frozenset())
            return _PassResult("Current")

        kubelet = _Kubelet(process, file, await self._running(process))
        profile = read_profile(desired) if desired and desired.name else None
        machine = read_host_info(HostFiles(self._options.root))
        self._unmet_requirements = (
            tuple(text[:_MAX_TEXT] for text in unmet_requirements(profile, machine)) if profile else ()
        )
        if profile and profile.dra:
            self._checkpoint.update_best_effort(isolated=format_cpus(profile.isolated))
        if not desired or desired.foreign:
            asked = profile.dra if profile else managers_are_off(file.settings)
            return await self._sync_cpu_driver(kubelet, asked)

        new = drop_in(profile) if profile else {}
        change = digest(file.text, as_text(new), desired.retry)
        if (last := self._files.last) and last.id != change:
            self._files.clear()
        if as_text(new) == file.text:
            result = await self._sync_cpu_driver(kubelet, managers_are_off(new))
            keys = differences(new, kubelet.running)
            self._check(profile, kubelet, machine)
            return _PassResult("Refused", _overridden(keys)) if keys else result

        handing_back = desired.turn == change and not managers_are_off(new) and not self._files.outcome
        await self._sync_cpu_driver(kubelet, managers_are_off(file.settings), withdrawn=handing_back)
        if self._files.outcome is ChangeOutcome.UNDONE:
            return _PassResult("Failed", f"{self._files.reason}; the old settings are back", change)
        self._check(profile, kubelet, machine)
        if desired.turn != change:
            return _PassResult("Pending", "waiting for the controller to approve the change", change)
        if handing_back and (
            claims := [str(cpu_claim.id) for cpu_claim in self.cpus.claims.prepared.values()]
        ):
            waiting = f"waiting for {pluralize(len(claims), 'CPU claim')}: {abbreviate(sorted(claims))}"
            return _PassResult("Releasing", waiting, change)
        if not desired.drained:
            return _PassResult("Ready", "waiting to be drained", change)
        if handing_back:
            await self.cpus.sync(False, None)  # before the kubelet pins anything itself
        record = KubeletConfigChange(FORMAT_VERSION, change, file.path, as_text(new), process.start)
        self._files.begin(record, file.text, outdated_checkpoints(kubelet.running, file.settings, new))
        return _PassResult("Applying", "restarting the kubelet", change)

    async def _sync_cpu_driver(
        self, kubelet: _Kubelet, asked: bool, *, withdrawn: bool = False
    ) -> _PassResult:
        """Runs the CPU driver if CPUs are to go to DRA (`asked`) and the kubelet's managers are off."""
        handed_over = asked and managers_are_off(kubelet.running)
        cpus = parse_cpus(self._checkpoint.current.isolated) - parse_cpus(
            kubelet.running.get("reservedSystemCPUs", "")
        )
        await self.cpus.sync(
            handed_over, cpus if handed_over and not (withdrawn or self._obstacle) else frozenset()
        )
        if handed_over and not self.cpus.offered and (error := self._obstacle or self.cpus.problem):
            return _PassResult("Refused", f"no CPU is offered: {error}")
        return _PassResult("Current")

    def _check(self, profile: Profile | None, kubelet: _Kubelet, machine: HostInfo) -> None:
        """Raises InputError if the profile cannot be applied to this kubelet and machine."""
        if not kubelet.file.path:
            raise InputError(_NO_DROP_IN_DIR)
        if profile:
            check_processor(profile, machine.processor)
            new = drop_in(profile)
            for problem in (
                *overrides(new, kubelet.process.flags, self._kubelet.later_files(kubelet.file)),
                *validate_kubelet_config(
                    merge_configs(kubelet.running, kubelet.file.settings, new), profile.isolated, machine
                ),
            ):
                raise InputError(problem)

    async def _running(self, kubelet: KubeletProcess) -> Settings:
        settings = self._checkpoint.current.settings
        return await self._kubelet.running(kubelet, settings.kubelet if settings else "")


def _overridden(keys: list[str]) -> str:
    return (
        f"the kubelet does not show the profile's {abbreviate(keys)}; "
        "a flag or another file must be overriding it"
    )
