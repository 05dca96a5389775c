"""What the package raises and warns with."""


class DataError(ValueError):
    """A table or array cannot be used as given. The message names the column, the row and the remedy."""


class ModelFileError(ValueError):
    """A model cannot be written to a file, or a file cannot be read as a model."""


class DataWarning(UserWarning):
    """The data were accepted, but may not mean what was intended."""


class FitWarning(UserWarning):
    """A fit finished, but its result needs care."""


class NearTieWarning(FitWarning):
    """In most states the data cannot tell the best actions apart, which makes the level of Q uncertain."""


class SupportWarning(FitWarning):
    """The log says too little about some recommendations, or about any gain from leaving usual care."""


class EvaluationWarning(UserWarning):
    """An off-policy estimate was made, but may mislead."""


class OverlapWarning(EvaluationWarning):
    """Too few logged episodes acted as the evaluated policy would."""


class TooLargeError(MemoryError, ValueError):
    """A job that would not fit in memory, refused before it starts."""
