import re
import subprocess
import sys

import httpx
import pytest

import pipeline
from trio_durable.testing import crash_test


@pytest.mark.slow
def test_failed_items_finish_with_one_command_and_the_feed_resumes(tmp_path):
    command = [sys.executable, pipeline.__file__]
    done = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path, timeout=150)
    assert done.returncode == 0, done.stderr
    assert "Saved 800 items. Failed, by status: {403: 200}" in done.stdout
    assert "200 items finished under the ids that they had" in done.stdout
    assert int(re.search(r"Run 2 of the step began after item (\d+)", done.stdout)[1]) >= 300
    assert "The feed has 1000 lines, for 1000 items" in done.stdout


async def test_the_import_survives_every_crash(autojump_clock):
    catalogue = pipeline.Catalogue(size=7)
    with pipeline.open_database(":memory:") as database:

        def setup():
            catalogue.requests.clear()
            database.execute("DELETE FROM items")

        def check(report):
            assert report == pipeline.Report(saved=6, failed={5: 403})
            assert [id for (id,) in database.execute("SELECT id FROM items")] == [1, 2, 3, 4, 6, 7]

        async with httpx.AsyncClient(
            transport=httpx.ASGITransport(catalogue.app), base_url="http://example"
        ) as http:
            await crash_test(
                pipeline.import_all, setup=setup, check=check, dependencies=[http, database]
            )


async def test_the_feed_is_whole_whichever_commit_a_crash_falls_on(autojump_clock, tmp_path):
    feed, lines = tmp_path / "feed", [str(id) for id in range(1, 131)]
    with pipeline.open_database(":memory:") as database:
        database.executemany("INSERT INTO items VALUES (?, ?)", zip(lines, lines, strict=True))
        crashes = await crash_test(
            pipeline.write_feed,
            str(feed),
            setup=lambda: feed.unlink(missing_ok=True),
            check=lambda last_id: feed.read_text().split() == lines,
            dependencies=[database],
        )
    assert crashes > 6
