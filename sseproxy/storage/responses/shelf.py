"""The name by which the engine finds the stored responses."""

from sseproxy.storage.responses.store import responses_location

shelf_location = responses_location
