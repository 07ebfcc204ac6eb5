"""IPython runs this at start-up in the kernels that `stand_in.demo.environment` describes."""

from stand_in.demo import start as _start

_start()
del _start
