"""What `import monarch` gives in a Python process that a Monarch program has started itself."""

from mesh_client.calls.features import register_feature
from mesh_client.monarch import aliases

register_feature(aliases.__name__)

__path__: list[str] = []
__getattr__ = aliases.attribute_finder("monarch")
