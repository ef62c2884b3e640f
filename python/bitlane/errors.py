"""bitlane's exceptions. The C++ classes of the same names are translated to them."""


class ArgumentError(ValueError, RuntimeError):
    """Invalid input. The message names the argument, the rule and the value."""


class UnsupportedProblemError(RuntimeError):
    """A valid call that the forced variant, this GPU or this build cannot run."""
