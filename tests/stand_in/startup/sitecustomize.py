"""Python imports this at start-up in the children that `stand_in.environment` describes."""

import os

if count := int(os.environ.get("STAND_IN_GPUS") or 0):
    from stand_in import install

    install(count)
