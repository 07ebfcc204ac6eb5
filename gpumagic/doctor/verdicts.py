"""The names of the check's steps and verdicts, which the doctor and its children share."""

STEPS = ("start", "guards", "overlap", "inside", "fault", "marks", "report")  # in the first child
FURTHER_FAULTS = ("default stream", "assert", "trap")  # in a child each
PASSED, LIMITED, FAILED, NOT_TRIED = "ok", "limited", "FAILED", "not tried"
PREFIX = "gpumagic-step "

Result = tuple[str, str]  # the verdict, and its reason
