"""Reason codes. Scripts match on the codes, so no code is ever renamed. docs/why.md explains each."""

from enum import StrEnum
from typing import NamedTuple


class ReasonCode(StrEnum):
    # Of the pod or a claim as a whole:
    WRONG_SCHEDULER = "WrongScheduler"
    SUSPENDED = "Suspended"
    POD_REFUSED = "PodRefused"
    SCHEDULING_GATED = "SchedulingGated"
    CLAIM_MISSING = "ClaimMissing"
    CLAIM_REFUSED = "ClaimRefused"
    CLAIM_UNUSABLE = "ClaimUnusable"
    CLASS_MISSING = "ClassMissing"
    INVALID_REQUEST = "InvalidRequest"
    BINDING_CONDITION = "BindingCondition"
    NO_DEVICES = "NoDevices"
    WRONG_MODE = "WrongMode"
    GPUS_NOT_READY = "GpusNotReady"
    NO_FRACTIONAL_POOL = "NoFractionalPool"
    # Of a device:
    STALE_POOL = "StalePool"
    INCOMPLETE_POOL = "IncompletePool"
    INVALID_POOL = "InvalidPool"
    UNREACHABLE = "Unreachable"
    SELECTOR_MISMATCH = "SelectorMismatch"
    SELECTOR_ERROR = "SelectorError"
    INSUFFICIENT_CAPACITY = "InsufficientCapacity"
    IN_USE = "InUse"
    INSUFFICIENT_COUNTERS = "InsufficientCounters"
    TAINTED = "Tainted"
    QUOTA_EXCEEDED = "QuotaExceeded"
    # Of a node's devices together:
    TOO_FEW_DEVICES = "TooFewDevices"
    CONSTRAINT_UNSATISFIED = "ConstraintUnsatisfied"
    SCHEDULER_DEFECT = "SchedulerDefect"
    EXTENDER_REFUSED = "ExtenderRefused"
    # Of a node:
    NODE_UNSCHEDULABLE = "NodeUnschedulable"
    NODE_TAINTED = "NodeTainted"
    NODE_SELECTOR_MISMATCH = "NodeSelectorMismatch"
    NODE_AFFINITY_MISMATCH = "NodeAffinityMismatch"
    ALLOCATED_ELSEWHERE = "AllocatedElsewhere"
    INSUFFICIENT_CPU = "InsufficientCPU"
    INSUFFICIENT_MEMORY = "InsufficientMemory"
    INSUFFICIENT_RESOURCE = "InsufficientResource"
    # Why there is no verdict:
    ORDER_DEPENDENT = "OrderDependent"
    POD_GROUP_TOO_LARGE = "PodGroupTooLarge"
    UNDECIDED = "Undecided"
    # After the scheduler:
    PREPARE_FAILED = "PrepareFailed"
    REJECTED = "Rejected"
    EVICTED = "Evicted"
    GPU_UNHEALTHY = "GpuUnhealthy"
    FEWER_GPUS = "FewerGpus"
    USER_NAMESPACE = "UserNamespace"


class FailureReason(NamedTuple):
    """Why a pod cannot be scheduled or run, as a code for scripts and a message for people."""

    code: ReasonCode
    message: str
    about: str = ""  # the name at fault, where a fix needs it
