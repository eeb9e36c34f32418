"""Every number by which the planner chooses. `python -m bench.planner` times both sides of them."""

# When a client's forward pass is not worth surveying, in numbers.

TRIFLING_WEIGHTS, TRIFLING_BATCH, TRIFLING_JOB = 2**16, 2**9, 2**22
TRIFLING_ACTIVATIONS = 2**14
"""The bytes that such a pass is taken to make."""

# How large a chunk may be.

CACHE_BYTES = 2**25
"""What a chunk may touch and stay in a CPU's last cache."""
MOST_CPU_BYTES = 2**27
"""A large model's chunks may outgrow the cache, up to this."""
SHARE_OF_MEMORY = 32
"""A chunk's forward pass gets this fraction of a device at most. Its backward needs as much."""
COMPILED_STEP_SHARE = 8
"""A compiled step starts quickly, so its chunks can be small enough to stay near the core."""
FEW_COPIES = 1 / 16
"""A compiled chunk is not made smaller to save copies that are at most this share of the work."""

# What is worth compiling.

COMPILED_CLIENTS = 32
"""Among unequal clients, a shape is compiled if this many have it."""
UNCOMPILED_SGD_BYTES = 2**18
"""From this size of model, plain SGD on factors beats a compiled step, which copies the weights."""
ALONE_BYTES, ALONE_CLIENTS = 2**18, 32
"""On a CPU, a model up to this size is compiled for one client, if so many would be vectorised.
A larger one gains more from clients that share each read of its weights."""
ALONE_STEPS, ALONE_UPDATES = 5, 32
"""Such a program holds up to so many steps, and steps times parameters. Each adds compile time."""

# What is worth vectorising on a CPU.

MANY_SHAPES, FEW_CLIENTS = 8, 2
"""Among more shapes than that, so few clients of a trifling job run in a loop."""

# Beyond those, `costs.py` weighs these nanoseconds, which were fitted on one core. Only their
# ratios matter, and a job near the balance runs about as quickly either way.

PASS, CALL, CELL = 300e3, 50e3, 200e3
"""Python's and autograd's time for a pass, for each op in it, and for a recurrent layer's step."""
VMAP_CALLS = 0.3
"""What `vmap` adds to that, as a fraction."""
SHARED_WEIGHT, OWN_WEIGHT, CELL_WEIGHT = 1.5, 2.5, 0.5
"""For a weight that a chunk reads once; that it holds per client; and then per recurrent step.
Stages move each client's weights out of the stack and back, which doubles the second."""
ACTIVATION, ATTENTION, NORM, RELAID_NORM = 1.0, 3.0, 4.0, 12.0
"""For each number of that kind under `vmap`. A norm after channels-last convolutions copies."""
RELAID, RECURRENT = 0.02, 0.3
"""For each multiplication: saved in a channels-last convolution, and lost outside oneDNN's LSTM."""

FOLDED_QUERIES = 8
"""From so many queries at once, wider products pay for a look at each op of a backward pass."""

# How results are written.

WRITTEN_ALONE = 2**12
"""From so many numbers, a scattered client's gradient goes straight to its row, with no copy."""
SCATTERED_BYTES = 2**28
"""On an accelerator, so many bytes of such gradients are made at once, and then copied."""
COMPILED_RESULT_BYTES = 2**22
"""A smaller result is quicker made inside the compiled call, even if that copies it once."""
STACKED_BYTES, STACKED_CLIENTS = 2**23, 256
"""A loop stacks the results of up to so many clients, so that each op on them serves them all."""
