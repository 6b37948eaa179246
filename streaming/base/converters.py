"""Spark DataFrames to datasets. Needs the extra `spark`."""

from streaming.integrations.spark import dataframe_to_mds
from streaming.integrations.spark_schema import (
    SPARK_TO_MDS,
    infer_dataframe_schema,
    is_json_compatible,
)

__all__ = ["SPARK_TO_MDS", "dataframe_to_mds", "infer_dataframe_schema", "is_json_compatible"]
