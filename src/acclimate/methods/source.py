"""No adaptation: the baseline."""

from acclimate.engine.network import Network
from acclimate.protocol import Method


class Source(Method):
    name = "source"
    dense = True
    exact = True

    def frozen(self) -> tuple[Network, None]:
        return self.network, None
