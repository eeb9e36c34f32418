"""Forward mode through a loop, which serves `step_grads` and the method `Forward`."""
