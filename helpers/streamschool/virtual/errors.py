"""Errors that only virtual GPUs raise."""


class NotModelledError(NotImplementedError):
    """The program uses something that virtual GPUs cannot run with CUDA's semantics."""

    def __str__(self) -> str:
        return f"virtual GPUs do not model {self.args[0]}"


class DeadlockError(RuntimeError):
    """A wait that can never end. Each argument is one link of the cycle, such as "a waits for b"."""

    def __str__(self) -> str:
        return "deadlock:" + "".join(f"\n  {link}" for link in self.args)
