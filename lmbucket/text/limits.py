"""What the readers refuse, so that a wrong file cannot use up the memory. See docs/formats.md."""

MAX_LINE_CHARACTERS = 120_000_000  # text8, a corpus of one line, has 100 million
MAX_BLANK_LINES = 5_000_000  # in a row
MAX_QUOTES_IN_LINE = 40_000  # with brackets, where a language's rules split it into sentences
MAX_VOCABULARY = 4_000_000  # the One Billion Word vocabulary has 793,471
MAX_WHOLE_FILE_CHARACTERS = 256_000_000
