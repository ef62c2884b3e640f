"""One module per kernel family, named after it. Each defines `cases(suite, device)`."""
