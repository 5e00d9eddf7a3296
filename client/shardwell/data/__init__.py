"""Training data as batches of slots: readers, datasets, patches and the networks that use them."""

from shardwell.data.batch import Batch, Ragged, Slot
from shardwell.data.dataset import Dataset
from shardwell.data.network import Feed, Network
from shardwell.data.patching import MergeReport
from shardwell.data.reader import Reader

__all__ = ["Batch", "Dataset", "Feed", "MergeReport", "Network", "Ragged", "Reader", "Slot"]
