"""Time every public function against the best plain torch for the same job.

Importing a module of jobs adds them to `registry.JOBS`.
"""

from bench.survey import clients, one_model, values

__all__ = ["clients", "one_model", "values"]
