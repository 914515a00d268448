"""The judge that applies a fold policy, for all hosts."""

# Older pickles look for the policy, the report and its lines in this module.
from arena._api.folding import FoldPolicy, FoldReport, Left, Reason
from arena._host.arguments import as_policy

__all__ = ["FoldPolicy", "FoldReport", "Judge", "Left", "Reason", "Refusal"]

_LEAST_ALLOWANCE = 64 << 10


class Refusal(Exception):
    """Raised to leave one fold. It ends in the report, never with the caller."""

    def __init__(self, reason: Reason, detail: str) -> None:
        super().__init__(detail)
        self.reason: Reason = reason
        self.detail = detail

    def of(self, op: str, name: str) -> Left:
        """The line of the report for the node that was left."""
        return Left(op, name, self.reason, self.detail)


class Judge:
    """Applies a policy to one model, whose constants take `stored_bytes` before the fold.

    Growth is the bytes that a whole expression adds to the model, less those of the stored
    constants that nothing needs afterwards. What one expression saves is no licence for
    another to grow.
    """

    def __init__(self, policy: FoldPolicy | None, stored_bytes: int) -> None:
        self.policy = as_policy(policy)
        allowance = self.policy.allowance
        default = max(_LEAST_ALLOWANCE, stored_bytes // 200)
        self.remaining = default if allowance is None else int(allowance)

    def check_operator(self, op: str) -> None:
        """Refuse an operator that the policy skips."""
        if op in self.policy.skip:
            raise Refusal("skipped", f"the policy skips {op}")

    def check_work(self, op: str, steps: int) -> None:
        """Refuse a fold that takes too many steps."""
        if steps > self.policy.work and op not in self.policy.force:
            limit = self.policy.work
            raise Refusal("work", f"it takes about {steps:,} steps, and the limit is {limit:,}")

    def check_growth(self, op: str, growth: int) -> None:
        """Refuse a fold that grows the model by more than what remains of the allowance."""
        if growth > self.remaining and op not in self.policy.force:
            raise self.too_big(growth)

    def too_big(self, growth: int) -> Refusal:
        """The refusal of a fold that grows the model by `growth` bytes."""
        return Refusal(
            "growth",
            f"it would add {growth:,} bytes, and {self.remaining:,} remain of the allowance",
        )

    def charge(self, growth: int) -> None:
        """Take the growth of a fold that was made out of the allowance."""
        self.remaining = max(0, self.remaining - max(0, growth))
