"""Errors that a user can act on. The commands print them as a sentence, not a traceback."""


class MapleError(Exception):
    """An expected failure, whose message names the cause and the remedy.

    Each argument is one line of the message. The commands escape line breaks within an argument.
    """

    exit_code = 1

    def __str__(self) -> str:
        return "\n".join(map(str, self.args))

    @property
    def lines(self) -> list[str]:
        """The message's lines. A subclass that words its own message has one."""
        return list(map(str, self.args)) if str(self) == MapleError.__str__(self) else [str(self)]


class UsageError(MapleError):
    """A mistake in the arguments or in a config file."""

    exit_code = 2
