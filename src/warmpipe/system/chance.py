"""Random numbers that keep nodes from acting together.

They come from the system, because the nodes of a fleet often seed the program's own numbers alike.
"""

import random

_source = random.SystemRandom()

uniform = _source.uniform
expovariate = _source.expovariate
