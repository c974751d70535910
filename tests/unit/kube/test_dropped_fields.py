from gpuherd.kube.dropped_fields import DroppedFieldsGuard


def test_a_write_is_skipped_only_if_it_would_store_the_same_again():
    guard = DroppedFieldsGuard()
    assert guard.is_current("a", wanted="whole", stored="whole")
    assert not guard.is_current("a", wanted="whole", stored="pruned")

    guard.record("a", sent="whole", stored="pruned")
    assert guard.is_current("a", wanted="whole", stored="pruned")
    assert not guard.is_current("a", wanted="newer", stored="pruned")
    assert not guard.is_current("a", wanted="whole", stored="edited")
    assert not guard.is_current("b", wanted="whole", stored="pruned")
