"""Python imports this at start-up in the children that `testbed.environment` describes."""

import os

if count := int(os.environ.get("SIMULATOR_GPUS") or 0):
    from testbed import install

    install(count)
