"""The map over clients. A verb checks a `Job`, makes a plan, and maps one client's function.

`check_job` counts the clients. `make_plan` gives each `ClientGroup` a `GroupPlan`, of which `Plan`
is the summary for users. `map_clients` yields `Chunk`s, and `collect` joins them. `ranks.py` puts a
process group around all of that.
"""

from diffparams._map.client_function import ClientFunction, Epilogue
from diffparams._map.client_job import NO_CLIENTS, ClientCount, InnerSteps, Job, Options, Purpose
from diffparams._map.grad_mode import keeps_graph
from diffparams._map.group_plan import Execution, GroupPlan, JobPlan
from diffparams._map.job_checks import check_job, expect_count, expect_stacked
from diffparams._map.mapping import Chunk, collect, map_clients
from diffparams._map.planning import make_plan, queries_at_once
from diffparams._map.shared_inputs import expand_shared
from diffparams._model.vectorise import ClientInputs

__all__ = [
    "NO_CLIENTS",
    "Chunk",
    "ClientCount",
    "ClientFunction",
    "ClientInputs",
    "Epilogue",
    "Execution",
    "GroupPlan",
    "InnerSteps",
    "Job",
    "JobPlan",
    "Options",
    "Purpose",
    "check_job",
    "collect",
    "expand_shared",
    "expect_count",
    "expect_stacked",
    "keeps_graph",
    "make_plan",
    "map_clients",
    "queries_at_once",
]
