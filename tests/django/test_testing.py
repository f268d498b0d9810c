import pytest

pytestmark = pytest.mark.slow


def test_under_pytest_django(site):
    output = site.run("-m", "pytest", "-q", "-p", "no:cacheprovider", "bank/under_pytest_django.py")
    assert " passed" in output and "skipped" not in output


def test_outside_a_test_it_leaves_the_outbox_alone(sqlite_site):
    sqlite_site.more_settings["EMAIL_BACKEND"] = "django.core.mail.backends.locmem.EmailBackend"
    sqlite_site.migrate()
    code = (
        "import django.core.mail as mail; mail.get_connection(); start('1', whose); run_pending()"
    )
    assert "is for tests" in sqlite_site.script(code, status=1)
    assert sqlite_site.query("SELECT execution_id FROM durable_outbox") == [("1",)]
