"""`python -m poolscope` is the command line."""

import os
import sys

from ._command import executable

os.execv(executable(), ["poolscope", *sys.argv[1:]])
