"""Training data as batches of slots: readers, datasets, patches and the networks that use them."""

from shardwell.data.batch import Batch, Ragged, Slot
from shardwell.data.dataset import Dataset, shares_of
from shardwell.data.discovery import find_files
from shardwell.data.files import bad_data, file_errors
from shardwell.data.network import Feed, Network
from shardwell.data.patching import MergeReport
from shardwell.data.reader import Reader
from shardwell.data.schema import Column, Schema
from shardwell.data.streams import batched, between, shuffled

__all__ = ["Batch", "Dataset", "Feed", "MergeReport", "Network", "Ragged", "Reader", "Slot"]
__all__ += ["Column", "Schema", "batched", "between", "find_files", "shares_of", "shuffled"]
__all__ += ["bad_data", "file_errors"]
