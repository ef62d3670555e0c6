"""Size limits on events, items and filters. They apply to files and to HTTP."""

MAX_ID_LENGTH = 256
MAX_QUANTITY = 10**12
MAX_TITLE_LENGTH = 2_000
MAX_CATEGORIES = 200
MAX_ATTRIBUTES_BYTES = 64 * 2**10  # bytes of JSON

MAX_FILTERS = 20  # of one list, shelf or boost
MAX_FILTER_LENGTH = 2_000
MAX_FILTER_VALUES = 100
