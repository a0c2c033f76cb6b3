"""The errors that a user can mend. Their messages are shown as they are, without a traceback."""


class SlidewiseError(Exception):
    """The job cannot start, or cannot go on."""


class SlideError(SlidewiseError):
    """One input cannot be embedded; the others can."""


class BrokenChunkError(SlideError):
    """One stored tile does not decode; the rest of its slide may."""
