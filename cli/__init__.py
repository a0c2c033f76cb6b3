"""The command line: it parses arguments, shows progress and calls the library."""
