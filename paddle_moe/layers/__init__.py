"""Drop-in `paddle.nn` layers."""
