from maple_core.errors import MapleError


class HubError(MapleError):
    """A dataset cannot be pushed."""
