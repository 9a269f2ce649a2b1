class RolloutError(Exception):
    """`status` is the HTTP status of a refusal, and `failed` the engines that a command missed."""

    def __init__(
        self, message: str, status: int | None = None, failed: tuple[str, ...] = ()
    ) -> None:
        super().__init__(message)
        self.status = status
        self.failed = failed
