"""The largest things that meshtwin takes. Past these it refuses before it allocates."""

MAX_DEVICES = 1024  # in one mesh
MAX_RANK = 16
MAX_SIZE = 2**31 - 1  # of one dim, and of all dims but the last together
MAX_ELEMENTS = 2**33  # on one device, with the last dim padded to whole tiles
MAX_CORE = 255  # either coordinate of a core
