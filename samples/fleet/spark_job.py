"""Gives a fleet's table of runs and its top call sites, from `poolscope export --format parquet`.

spark-submit spark_job.py FLEET_DIRECTORY [--output DIRECTORY]
"""

from __future__ import annotations

import argparse
from pathlib import Path

from pyspark.sql import SparkSession

TABLES = ("runs", "events", "samples", "stacks")
QUERIES = ("runs", "top_sites")


def name_tables(spark: SparkSession, fleet: str) -> None:
    """Makes a view of each table of the export."""
    # Spark would guess that a run named 1e5 or 007 is a number.
    spark.conf.set("spark.sql.sources.partitionColumnTypeInference.enabled", "false")
    for name in TABLES:
        table = spark.read.parquet(f"{fleet}/{name}")
        table.withColumn("rank", table["rank"].cast("bigint")).createOrReplaceTempView(name)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("fleet", help="the export's directory, on any file system that Spark reads")
    parser.add_argument("--output", help="also write each result there, as lines of JSON")
    args = parser.parse_args()

    spark = SparkSession.builder.appName("poolscope fleet").getOrCreate()
    name_tables(spark, args.fleet)
    for name in QUERIES:
        result = spark.sql(Path(__file__).with_name(f"{name}.sql").read_text()).cache()
        result.show(50, truncate=60)
        if args.output:
            result.coalesce(1).write.json(f"{args.output}/{name}", ignoreNullFields=False)
    spark.stop()


if __name__ == "__main__":
    main()
