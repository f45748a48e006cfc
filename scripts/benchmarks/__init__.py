"""Each module but `harness` has `cases()`, which yields `harness.Case`s."""
