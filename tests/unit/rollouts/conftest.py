from tests.collecting import trueroll  # noqa: F401
