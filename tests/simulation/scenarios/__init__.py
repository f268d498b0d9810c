"""What the simulation runs. Each module here defines one `Scenario`, and all run together."""

import importlib
import pkgutil

from ..scenario import Scenario

for module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{module.name}")

SCENARIOS = sorted(Scenario.__subclasses__(), key=lambda each: each.__name__)
