"""Learning by random construction: AND/OR trees and networks that are drawn until they fit."""

from lfp_lightning.simplicity.bits import all_inputs, truth_table
from lfp_lightning.simplicity.boolean_learning import fit_trees, random_consistent_function
from lfp_lightning.simplicity.network_learning import Chains, fit_by_descent, fit_by_markov_chain, fit_networks
from lfp_lightning.simplicity.networks import NetworkPrior, Networks
from lfp_lightning.simplicity.search import Fits, SearchExhausted
from lfp_lightning.simplicity.tree_law import (
    complexities,
    function_distribution,
    learnable_complexity,
    overfitting_bound,
)
from lfp_lightning.simplicity.trees import Trees, random_trees

__all__ = [
    "Chains",
    "Fits",
    "NetworkPrior",
    "Networks",
    "SearchExhausted",
    "Trees",
    "all_inputs",
    "complexities",
    "fit_by_descent",
    "fit_by_markov_chain",
    "fit_networks",
    "fit_trees",
    "function_distribution",
    "learnable_complexity",
    "overfitting_bound",
    "random_consistent_function",
    "random_trees",
    "truth_table",
]
