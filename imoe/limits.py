"""The limits on the sizes and the nesting of a config. docs/limits.md lists them, with all others.

Each lies well above what real runs use. It turns a slip of a few digits, which would hang or crash, into an
error that names the key. What costs no memory, such as a seed or a number of iterations, has no such limit.
"""

MOST_LAYERS = 2**10  # Setting the initial weights takes time in proportion to its square.
MOST_WIDTH = 2**20
MOST_EXPERTS = 2**20
MOST_VOCABULARY = 2**26
MOST_POSITIONS = 2**24
MOST_SIDE = 2**16
MOST_REPEATS = 2**12
LARGEST_FACTOR = 34 * 10**37

MOST_BATCH_SIZE = 2**20
MOST_UPDATE_SAMPLES = 2**24

MOST_PROCESSES = 2**10
MOST_RANKS = 2**17
LONGEST_TIMEOUT = 10**9  # Seconds. torch counts nanoseconds in 64 bits.

DEEPEST_CONFIG = 100  # A checkpoint holds the config, and nothing deeper.
MOST_CONFIG_VALUES = 10**7
MOST_CONFIG_FILES = 256
MOST_DIGITS = 100
