"""The parts of a run. Each measures one thing, and knows its own tables and targets. `--only` picks among them.

They run in this order, so that a run that is cut off has the headline: whole models against the peers.
"""

from . import counts, cpu, host, models, sizes, startup, sweep, throughput

PARTS = {
    "models": models.MODEL_PART,
    "rows": throughput.ROW_PART,
    "losses": throughput.LOSS_PART,
    "stages": throughput.STAGE_PART,
    "fused": throughput.FUSED_PART,
    "host": host.PART,
    "operators": throughput.OPERATOR_PART,
    "derivatives": models.PENALTY_PART,
    "sweep": sweep.PART,
    "sizes": sizes.PART,
    "first-call": startup.FIRST_CALL,
    "import": startup.IMPORT,
    "counts": counts.PART,
    "cpu": cpu.PART,
}
