"""One module for each subcommand of `paddle-moe`, with `add_arguments(parser)` and `run(args)`."""
