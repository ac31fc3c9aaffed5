"""The parts of a run. Each measures one thing, and knows its own tables and targets. `--only` picks among them."""

from . import counts, cpu, host, models, sizes, startup, sweep, throughput

PARTS = {
    "fused": throughput.FUSED_PART,
    "rows": throughput.ROW_PART,
    "operators": throughput.OPERATOR_PART,
    "models": models.MODEL_PART,
    "derivatives": models.PENALTY_PART,
    "counts": counts.PART,
    "host": host.PART,
    "sweep": sweep.PART,
    "sizes": sizes.PART,
    "first-call": startup.FIRST_CALL,
    "import": startup.IMPORT,
    "cpu": cpu.PART,
}
