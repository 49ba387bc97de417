"""One short module a command: parse, call the library, print."""
