from tests.images.people import alice, bob, carol, place  # noqa: F401
