from trio_durable import scheduling


def test_the_public_names_are_the_listed_ones_and_are_documented():
    public = {name for name in vars(scheduling) if not name.startswith("_")}
    assert public == set(scheduling.__all__)
    assert all(getattr(scheduling, name).__doc__ for name in public)
