"""Each module here has a dict `WORKLOADS`: name -> function from a device to a `Workload`.

torch is seeded before that function is called. Modules import peers only in a contender's `build`.
"""
