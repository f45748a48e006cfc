"""A module with `cases()` for each family, under the name that it has in `paddle_moe`."""
