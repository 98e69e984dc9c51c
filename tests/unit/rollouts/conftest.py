from tests.collecting import collect, trueroll  # noqa: F401
