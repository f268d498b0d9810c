"""An encrypted store under real workers."""

import pydantic
import pytest

import trio_durable as durable
from tests.programs import line_with, worker
from trio_durable._stores.cipher import KEYS_VARIABLE

from .test_encryption import KEY, SECRET


class Patient(pydantic.BaseModel):
    name: str
    allergies: set[str]


@durable.function
def admit(patient: Patient) -> Patient:
    print("admitting", flush=True)
    return patient.model_copy(update={"allergies": patient.allergies | {"latex"}})


@durable.function
def announce(patient: Patient) -> None:
    print("admitted", flush=True)


@durable.function
async def stay(ctx: durable.Context, patient: Patient) -> Patient:
    patient = await ctx.run(admit, patient)
    await ctx.run(announce, patient)
    await ctx.promise("discharge", str)
    return patient


functions = [admit, announce, stay]


@pytest.mark.slow
def test_a_workflow_on_models_resumes_after_a_kill(location, shows, monkeypatch):
    monkeypatch.setenv(KEYS_VARIABLE, KEY)
    store = f"{location}&lease=2" if "://" in location else location
    patient = Patient(name=SECRET, allergies=set("abcdef"))
    with durable.connect(store) as client:
        with worker(store, f"{__name__}:functions", PYTHONHASHSEED=1) as first:
            client.start("bed-1", stay, patient)
            line_with(first, "admitted")
        client.resolve("bed-1", "discharge", SECRET)
        with worker(store, f"{__name__}:functions", PYTHONHASHSEED=2) as second:
            result = client.result("bed-1")
            second.kill()
            assert "admitting" not in second.stdout.read()
    assert result == Patient(name=SECRET, allergies={*"abcdef", "latex"})
    assert shows("bed-1") and not shows(SECRET)
