"""Rebuilding the agent's record of claims from the kubelet's checkpoint."""

from gpuherd.dra.agent.cdi import ClaimFiles
from gpuherd.dra.agent.prepare import ClaimPreparer
from gpuherd.kubelet import dra_checkpoint
from gpuherd.node_state.checkpoint import CheckpointStore
from tests.support.helpers import claim, grant

HELD = claim("c", grant())


def books(folder, monkeypatch, *checkpoints):
    async def read(_, claims):
        return {one.uid: HELD for one in claims}

    answers, state = iter(checkpoints), CheckpointStore(folder)
    monkeypatch.setattr(dra_checkpoint, "prepared_claims", lambda _: next(answers))
    monkeypatch.setattr(ClaimPreparer, "_read", read)
    return ClaimPreparer(
        "node", None, state, None, None, ClaimFiles(folder / "cdi", folder / "links"), folder
    ), state


async def test_a_checkpoint_that_cannot_be_read_is_asked_again(tmp_path, monkeypatch):
    claims, state = books(tmp_path, monkeypatch, None, {HELD.id: []})
    await claims.recover_from_kubelet()
    await claims.recover_from_kubelet()
    assert list(state.current.claims) == [HELD.id.uid]


async def test_a_claim_that_has_just_been_unprepared_is_not_taken_back(tmp_path, monkeypatch):
    claims, state = books(tmp_path, monkeypatch, {HELD.id: []})
    await claims.unprepare([HELD.id])
    await claims.recover_from_kubelet()
    assert state.current.claims == {}


def test_a_checkpoint_with_a_read_error_does_not_show_that_no_claim_is_held(tmp_path):
    files = ClaimFiles(tmp_path / "cdi", tmp_path / "links")
    claims = ClaimPreparer("node", None, CheckpointStore(tmp_path), None, None, files, tmp_path)
    assert not claims.any_held()  # a kubelet without DRA has no such file
    (tmp_path / "dra_manager_state").mkdir()
    assert claims.any_held()
