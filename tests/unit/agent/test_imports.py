"""What the agent's processes load. Each test needs an interpreter that has imported nothing yet."""

import os
import subprocess
import sys

import pytest
import trustme

AGENT = """
import ssl, sys
import gpuherd.cli.main, gpuherd.cli.agent
from gpuherd.agent.memory import prepare_process
assert "aiohttp" not in sys.modules
prepare_process()
import gpuherd.agent.main
large = {"aiohttp.web", "kubernetes", "numpy", "prometheus_client", "pynvml", "rattler", "rich", "trustme"}
assert not large & sys.modules.keys()
assert len(ssl.create_default_context().get_ca_certs()) == 1
"""
NVML_CHILD = """
import sys
import gpuherd.vendors.nvidia.{}
assert not {{"asyncio", "ctypes.util", "typing_extensions"}} & sys.modules.keys()
import ctypes.util, pynvml
assert pynvml.find_library("c") == ctypes.util.find_library("c")
"""


def test_the_agent_loads_no_large_library_and_can_still_trust_the_systems_authorities(tmp_path):
    trustme.CA().cert_pem.write_to_path(authority := tmp_path / "ca.pem")
    subprocess.run(
        [sys.executable, "-c", AGENT], env=os.environ | {"SSL_CERT_FILE": str(authority)}, check=True
    )


@pytest.mark.parametrize("module", ["nvml_watch_child", "nvml_limits_child"])
def test_nvmls_lasting_processes_leave_out_modules_that_can_still_be_imported(module):
    subprocess.run([sys.executable, "-c", NVML_CHILD.format(module)], check=True)
