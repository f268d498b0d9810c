import json
import logging

import pytest

import trio_durable as durable
from trio_durable.testing import open_test_engine, replay

ran = []


@durable.function
async def step(label: str) -> str:
    ran.append(label)
    return label


def flow(labels, *, version=1, wait=False, fail=False):
    @durable.function(name="flow", version=version)
    async def workflow(ctx: durable.Context) -> None:
        ctx.logger.warning("working")
        for label in labels:
            await ctx.run(step, label)
        if wait:
            await ctx.publish("waiting")
            await ctx.promise("go", None)
        if fail:
            raise ValueError("broken")

    return workflow


@pytest.fixture
async def finished():
    async with open_test_engine([workflow := flow("ab")]) as engine:
        await engine.run("one", workflow)
        history = await (await engine.get("one")).history()
    ran.clear()
    return history


async def test_the_same_code_passes_and_has_no_effect(finished, caplog):
    caplog.clear()
    with caplog.at_level(logging.DEBUG):
        await replay([flow("ab")], finished)
    assert ran == [] and caplog.records == []


@pytest.mark.parametrize(
    ("code", "reason"),
    [
        (flow("ba"), r'expected call \S+, step .step. with {"label":"a"}, but the code made'),
        (flow("a"), "but the workflow ended"),
        (flow("abc"), "expected the workflow to return, but the code made"),
        (flow("ab", fail=True), "but the workflow raised ValueError: broken"),
    ],
)
async def test_changed_code_fails_with_the_reason(finished, code, reason):
    with pytest.raises(AssertionError, match=reason) as caught:
        await replay([code], finished)
    assert isinstance(caught.value, durable.Blocked) and ran == []


@pytest.mark.parametrize("terminated", [False, True])
async def test_code_may_change_beyond_an_unfinished_history(terminated):
    async with open_test_engine([workflow := flow("a", wait=True)]) as engine:
        handle = await engine.start("one", workflow)
        await anext(engine.subscribe("one"))
        if terminated:
            await engine.terminate("one")
        history = await handle.history()
    await replay([flow("a", wait=True, fail=True)], history)
    with pytest.raises(durable.Blocked):
        await replay([flow("ab", wait=True)], history)


async def test_every_form_of_an_export_is_taken(finished, tmp_path):
    text = finished.export()
    path = tmp_path / "history.json"
    path.write_text(json.dumps(json.loads(text), indent=2), encoding="utf-8-sig", newline="\r\n")
    for form in (text, text.encode(), json.loads(text), path, path.read_text()):
        await replay([flow("ab")], form)
        with pytest.raises(durable.Blocked):
            await replay([flow("ba")], form)


async def test_mistakes_are_named(finished):
    with pytest.raises(durable.NotFound, match="'flow', version 1"):
        await replay([flow("ab", version=2)], finished)
    for bad in ("", "history.json", "[]", finished.export()[:-5], finished.export() * 2):
        with pytest.raises(durable.SerializationError, match="isn't one exported history"):
            await replay([flow("ab")], bad)
    with pytest.raises(durable.SerializationError, match="UTF-8"):
        await replay([flow("ab")], finished.export().encode("utf-16"))
