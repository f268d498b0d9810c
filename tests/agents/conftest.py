def pytest_configure(config):
    # pydantic-ai's suite marks its tests for anyio's plugin. Here pytest-trio runs them.
    config.addinivalue_line("markers", "anyio: unused")
