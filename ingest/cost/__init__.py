"""What a model costs, from its IR alone: parameters, weight bytes, multiply-accumulates and memory."""

from ingest.cost.parameters import count_parameters
from ingest.cost.report import Cost, Gap, OperatorCost, cost_of

__all__ = ["Cost", "Gap", "OperatorCost", "cost_of", "count_parameters"]
