"""An agent that dies right after one step: `python dying_agent.py STEP ARGUMENT...`."""

import os
import sys
from unittest import mock

from gpuherd.cli.main import main
from gpuherd.kubelet.cdi import CdiFiles
from gpuherd.limits.agent import cgroup_limits
from gpuherd.limits.agent.enforcer import LimitEnforcer
from gpuherd.limits.agent.requests import RequestDirectory
from gpuherd.node_state.checkpoint import CheckpointStore

# In the order in which they come. Each has a test of the call's arguments, since some calls have other uses.
STEPS = {
    "choose": (LimitEnforcer, "choose", lambda *_: True),
    "record-claim": (CheckpointStore, "update", lambda _, claims=None, **__: claims),
    "write-spec": (CdiFiles, "write_spec", lambda *_: True),
    "take-request": (RequestDirectory, "open_answer", lambda *_: True),
    "limit-pod": (cgroup_limits, "_ensure", lambda _, cgroup, *__: cgroup.name.startswith("pod")),
    "limit-container": (cgroup_limits, "_ensure", lambda _, cgroup, *__: not cgroup.name.startswith("pod")),
    "record-container": (RequestDirectory, "save", lambda *_: True),
    "answer": (RequestDirectory, "finish", lambda *_: True),
}

if __name__ == "__main__":
    owner, name, applies = STEPS[sys.argv.pop(1)]
    real = getattr(owner, name)

    def and_die(*arguments, **options):
        result = real(*arguments, **options)
        if applies(*arguments, **options):
            os._exit(9)
        return result

    mock.patch.object(owner, name, and_die).start()
    main()
