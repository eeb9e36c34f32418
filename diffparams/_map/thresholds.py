"""The sizes at which the planner changes its choice. `python -m bench.planner` times both sides."""

# A job below all three of these is too small to be worth profiling. They count numbers.

SMALL_WEIGHTS = 2**16
SMALL_BATCH = 2**9
SMALL_JOB = 2**22
"""The weights and the batch of all clients together."""
SMALL_ACTIVATIONS = 2**14
"""The bytes that one client of such a job is assumed to make in its forward pass."""

# How large a chunk may be.

CACHE_BYTES = 2**25
"""What a chunk may touch and still stay in a CPU's last cache."""
MOST_CPU_BYTES = 2**27
"""A large model's chunks may outgrow the cache, up to this size."""
WEIGHT_READS = 4
"""A chunk reads all the weights, so it may hold this many times their size to pay for that."""
FACTORED_WEIGHT_READS = 2
"""The same for steps on factored weights, whose chunks then take about the memory of a loop."""
MOST_DEVICE_BYTES = 2**38
"""A device that reports more memory than this is taken to have this much."""
MEMORY_DIVISOR = 32
"""A chunk's forward pass gets at most one in this many bytes. Its backward pass needs as much."""
COMPILED_STEP_DIVISOR = 8
"""A compiled step starts quickly, so its chunks are this much smaller, to stay near the core."""
FEW_COPIES = 1 / 16
"""A compiled chunk is not made smaller to save copies that are at most this share of the work."""
STACKED_BYTES = 2**23
STACKED_CLIENTS = 256
"""A loop stacks the results of up to this many clients, so that each later op serves them all."""

# Which weights stay factored through the steps.

FACTORED_NUMBERS = 2**17
FACTORED_NUMBERS_ON_DEVICE = 2**24
"""With fewer numbers in all clients' copies of a weight, its factors' further ops cost more."""
FACTORED_SHARE = 1.0
"""A weight's factors may grow to this share of its size."""
FACTORED_SHARE_IN_PLACE = 0.45
"""The same where dense weights would be changed in place, which costs far less than copies."""
CONVOLUTION_DISCOUNT = 0.5
"""A convolution's factors may be only so much of that, since its input must be unfolded."""
SPARED_TO_BEAT_IN_PLACE = 0.5
"""Steps in place are quicker, unless factors spare the clients this share of the weights."""
MATCHES_PER_ROW = 64
"""So many comparisons of ids for each row of a table cost as much as a copy of the table."""

# What is worth compiling.

COMPILED_CLIENTS = 32
"""Among unequal clients, a shape is compiled if this many clients or steps have it."""
UNCOMPILED_SGD_BYTES = 2**18
"""From this size of model, plain SGD on factors beats a compiled step, which copies the weights."""
NATIVE_BYTES = 2**18
"""On a CPU, a model up to this size is compiled for one client and run in a native loop. A larger
one gains more from clients that share each read of its weights."""
NATIVE_CLIENTS = 32
"""The native loop is used if this many clients would be vectorised, whatever their real number."""
NATIVE_STEPS = 5
NATIVE_UPDATES = 32
"""The most steps, and steps times parameters, in one client's program. Each adds compile time."""
WRITTEN_OUT_UPDATES = 64
"""The same for factored steps, which in one program need no rows of zeros."""

# What is worth vectorising on a CPU, for a small job. `cost_model.py` decides for the others.

MANY_SHAPES = 8
FEW_CLIENTS = 2
"""Among more than `MANY_SHAPES` groups, one with this few clients runs in a loop."""
