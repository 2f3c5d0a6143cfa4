from tests.support.pipelines import misbehaving_operator, pipeline  # noqa: F401
