"""What the daemons are sent: the scheduler's calls, and the container runtime's frames."""

import asyncio

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from gpuherd.extender.protocol import FilterArgs
from gpuherd.kubelet import ttrpc
from gpuherd.kubelet.proto import nri_pb2 as wire
from gpuherd.placement.capacity import free_capacity
from gpuherd.placement.fit import place
from gpuherd.placement.gas_labels import GasNodePolicy
from gpuherd.placement.request_parsing import parse_gpu_request
from gpuherd.placement.requests import InvalidGpuRequestError
from gpuherd.util.codec import decode
from tests.support.fakes.nri_runtime import farewell, framed
from tests.support.fuzzing import bytes_near, on_files, outcome, spoiled_json
from tests.support.helpers import asking, card, manifest

CARDS = (card(0, tiles=2), card(1, tiles=2))
POD = manifest(
    "p",
    asking("a", memory="1Gi", millicores=100),
    asking("b"),
    asking("c", gpus=2, tiles=2),
    init=[asking("side", sidecar=True), asking("first")],
    notes={"gas-same-gpu": "a,b", "gas-deny": "card7", "gpuherd.io/pci-id": "8086:56c0"},
)


@given(spoiled_json({"Pod": POD, "NodeNames": ["a"]}))
@example(b'{"New": ' + b"[" * 2000)
def test_a_schedulers_call_is_refused_or_each_container_gets_the_gpus_that_it_asks_for(body):
    args = outcome(ValueError, decode, body, FilterArgs)
    if demand := args and outcome(InvalidGpuRequestError, parse_gpu_request, args.pod):
        placed = place(demand, free_capacity(CARDS, "none", "Share", GasNodePolicy(), []))
        assert isinstance(placed, str) or all(
            len({seat.gpu for seat in placed[part.container]}) == part.gpus for part in demand.containers
        )


async def received(chunks):
    reader, found = asyncio.StreamReader(), []
    for chunk in chunks:
        reader.feed_data(chunk)
    reader.feed_eof()
    with pytest.raises(EOFError):  # noqa: PT012 - what came before the end is wanted too
        async for message in ttrpc.messages(reader):
            found.append(message)
    return found


@given(st.lists(st.tuples(st.sampled_from([1, 2]), st.integers(0, 2**32 - 1), st.integers(0, 9000))))
def test_frames_come_out_as_they_went_in(sent):
    messages = [ttrpc.Message(way, stream, ttrpc.REQUEST, bytes(size)) for way, stream, size in sent]
    assert asyncio.run(received(piece for one in messages for piece in ttrpc.frames(one))) == messages


CONTAINER = {
    "id": "c",
    "pod_sandbox_id": "p",
    "env": ["A=1"],
    "linux": {"resources": {"cpu": {"cpus": "0-3"}}},
}
CALLS = {
    "Configure": b"",
    "Synchronize": wire.SynchronizeRequest(pods=[{"id": "p"}], containers=[CONTAINER]).SerializeToString(),
    "CreateContainer": wire.CreateContainerRequest(container=CONTAINER).SerializeToString(),
    "StateChange": wire.StateChangeEvent(event=7, container=CONTAINER).SerializeToString(),
    "StopContainer": wire.StopContainerRequest(container=CONTAINER).SerializeToString(),
}
ANY_CALL = st.builds(
    framed, st.sampled_from(list(CALLS)), st.sampled_from(list(CALLS.values())) | bytes_near(*CALLS.values())
)


@on_files
@given(
    st.lists(ANY_CALL, max_size=5).map(b"".join) | bytes_near(b"".join(map(framed, CALLS, CALLS.values())))
)
def test_whatever_the_runtime_sends_ends_in_an_error_that_is_tried_again(tmp_path, sent):
    assert asyncio.run(farewell(tmp_path, sent))


def test_a_message_that_is_not_understood_is_not_taken_for_a_hang_up(tmp_path):
    assert "cannot be read" in asyncio.run(farewell(tmp_path, framed("Synchronize", b"\xff")))
