"""Errors that a user can act on. The commands print them as a sentence, not a traceback."""


class MapleError(Exception):
    """An expected failure, whose message names the cause and the remedy."""

    exit_code = 1


class UsageError(MapleError):
    """A mistake in the arguments or in a config file."""

    exit_code = 2
