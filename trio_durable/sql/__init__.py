"""Steps and starts that commit with the application's own data. It needs ``trio-durable[sql]``."""

from ._database import Database
from ._decorator import transaction

__all__ = ["Database", "transaction"]
