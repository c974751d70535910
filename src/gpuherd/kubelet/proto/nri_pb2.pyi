from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Call(_message.Message):
    __slots__ = ("service", "method", "payload")
    SERVICE_FIELD_NUMBER: _ClassVar[int]
    METHOD_FIELD_NUMBER: _ClassVar[int]
    PAYLOAD_FIELD_NUMBER: _ClassVar[int]
    service: str
    method: str
    payload: bytes
    def __init__(self, service: _Optional[str] = ..., method: _Optional[str] = ..., payload: _Optional[bytes] = ...) -> None: ...

class Answer(_message.Message):
    __slots__ = ("status", "payload")
    class Status(_message.Message):
        __slots__ = ("code", "message")
        CODE_FIELD_NUMBER: _ClassVar[int]
        MESSAGE_FIELD_NUMBER: _ClassVar[int]
        code: int
        message: str
        def __init__(self, code: _Optional[int] = ..., message: _Optional[str] = ...) -> None: ...
    STATUS_FIELD_NUMBER: _ClassVar[int]
    PAYLOAD_FIELD_NUMBER: _ClassVar[int]
    status: Answer.Status
    payload: bytes
    def __init__(self, status: _Optional[_Union[Answer.Status, _Mapping]] = ..., payload: _Optional[bytes] = ...) -> None: ...

class Registration(_message.Message):
    __slots__ = ("name", "index")
    NAME_FIELD_NUMBER: _ClassVar[int]
    INDEX_FIELD_NUMBER: _ClassVar[int]
    name: str
    index: str
    def __init__(self, name: _Optional[str] = ..., index: _Optional[str] = ...) -> None: ...

class Subscription(_message.Message):
    __slots__ = ("events",)
    EVENTS_FIELD_NUMBER: _ClassVar[int]
    events: int
    def __init__(self, events: _Optional[int] = ...) -> None: ...

class Resources(_message.Message):
    __slots__ = ("cpu",)
    class Cpu(_message.Message):
        __slots__ = ("cpus", "mems")
        CPUS_FIELD_NUMBER: _ClassVar[int]
        MEMS_FIELD_NUMBER: _ClassVar[int]
        cpus: str
        mems: str
        def __init__(self, cpus: _Optional[str] = ..., mems: _Optional[str] = ...) -> None: ...
    CPU_FIELD_NUMBER: _ClassVar[int]
    cpu: Resources.Cpu
    def __init__(self, cpu: _Optional[_Union[Resources.Cpu, _Mapping]] = ...) -> None: ...

class Pod(_message.Message):
    __slots__ = ("id", "namespace")
    ID_FIELD_NUMBER: _ClassVar[int]
    NAMESPACE_FIELD_NUMBER: _ClassVar[int]
    id: str
    namespace: str
    def __init__(self, id: _Optional[str] = ..., namespace: _Optional[str] = ...) -> None: ...

class Container(_message.Message):
    __slots__ = ("id", "pod_id", "state", "env", "linux")
    class Linux(_message.Message):
        __slots__ = ("resources",)
        RESOURCES_FIELD_NUMBER: _ClassVar[int]
        resources: Resources
        def __init__(self, resources: _Optional[_Union[Resources, _Mapping]] = ...) -> None: ...
    ID_FIELD_NUMBER: _ClassVar[int]
    POD_ID_FIELD_NUMBER: _ClassVar[int]
    STATE_FIELD_NUMBER: _ClassVar[int]
    ENV_FIELD_NUMBER: _ClassVar[int]
    LINUX_FIELD_NUMBER: _ClassVar[int]
    id: str
    pod_id: str
    state: int
    env: _containers.RepeatedScalarFieldContainer[str]
    linux: Container.Linux
    def __init__(self, id: _Optional[str] = ..., pod_id: _Optional[str] = ..., state: _Optional[int] = ..., env: _Optional[_Iterable[str]] = ..., linux: _Optional[_Union[Container.Linux, _Mapping]] = ...) -> None: ...

class Update(_message.Message):
    __slots__ = ("container_id", "linux", "ignore_failure")
    class Linux(_message.Message):
        __slots__ = ("resources",)
        RESOURCES_FIELD_NUMBER: _ClassVar[int]
        resources: Resources
        def __init__(self, resources: _Optional[_Union[Resources, _Mapping]] = ...) -> None: ...
    CONTAINER_ID_FIELD_NUMBER: _ClassVar[int]
    LINUX_FIELD_NUMBER: _ClassVar[int]
    IGNORE_FAILURE_FIELD_NUMBER: _ClassVar[int]
    container_id: str
    linux: Update.Linux
    ignore_failure: bool
    def __init__(self, container_id: _Optional[str] = ..., linux: _Optional[_Union[Update.Linux, _Mapping]] = ..., ignore_failure: _Optional[bool] = ...) -> None: ...

class Listing(_message.Message):
    __slots__ = ("pods", "containers", "more")
    PODS_FIELD_NUMBER: _ClassVar[int]
    CONTAINERS_FIELD_NUMBER: _ClassVar[int]
    MORE_FIELD_NUMBER: _ClassVar[int]
    pods: _containers.RepeatedCompositeFieldContainer[Pod]
    containers: _containers.RepeatedCompositeFieldContainer[Container]
    more: bool
    def __init__(self, pods: _Optional[_Iterable[_Union[Pod, _Mapping]]] = ..., containers: _Optional[_Iterable[_Union[Container, _Mapping]]] = ..., more: _Optional[bool] = ...) -> None: ...

class Updates(_message.Message):
    __slots__ = ("updates", "more")
    UPDATES_FIELD_NUMBER: _ClassVar[int]
    MORE_FIELD_NUMBER: _ClassVar[int]
    updates: _containers.RepeatedCompositeFieldContainer[Update]
    more: bool
    def __init__(self, updates: _Optional[_Iterable[_Union[Update, _Mapping]]] = ..., more: _Optional[bool] = ...) -> None: ...

class ContainerEvent(_message.Message):
    __slots__ = ("pod", "container")
    POD_FIELD_NUMBER: _ClassVar[int]
    CONTAINER_FIELD_NUMBER: _ClassVar[int]
    pod: Pod
    container: Container
    def __init__(self, pod: _Optional[_Union[Pod, _Mapping]] = ..., container: _Optional[_Union[Container, _Mapping]] = ...) -> None: ...

class StateChange(_message.Message):
    __slots__ = ("event", "container")
    EVENT_FIELD_NUMBER: _ClassVar[int]
    CONTAINER_FIELD_NUMBER: _ClassVar[int]
    event: int
    container: Container
    def __init__(self, event: _Optional[int] = ..., container: _Optional[_Union[Container, _Mapping]] = ...) -> None: ...

class Creation(_message.Message):
    __slots__ = ("adjust", "updates")
    class Adjustment(_message.Message):
        __slots__ = ("linux",)
        class Linux(_message.Message):
            __slots__ = ("resources",)
            RESOURCES_FIELD_NUMBER: _ClassVar[int]
            resources: Resources
            def __init__(self, resources: _Optional[_Union[Resources, _Mapping]] = ...) -> None: ...
        LINUX_FIELD_NUMBER: _ClassVar[int]
        linux: Creation.Adjustment.Linux
        def __init__(self, linux: _Optional[_Union[Creation.Adjustment.Linux, _Mapping]] = ...) -> None: ...
    ADJUST_FIELD_NUMBER: _ClassVar[int]
    UPDATES_FIELD_NUMBER: _ClassVar[int]
    adjust: Creation.Adjustment
    updates: _containers.RepeatedCompositeFieldContainer[Update]
    def __init__(self, adjust: _Optional[_Union[Creation.Adjustment, _Mapping]] = ..., updates: _Optional[_Iterable[_Union[Update, _Mapping]]] = ...) -> None: ...
