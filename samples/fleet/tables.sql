-- DuckDB: names the tables of a Parquet export. The variable `fleet` is its directory.
CREATE OR REPLACE TEMP MACRO fleet_table(name) AS TABLE
SELECT * FROM read_parquet(
    coalesce(getvariable('fleet'), 'fleet') || '/' || name || '/*/*/*/*.parquet',
    hive_partitioning = true,
    hive_types = {'run': VARCHAR, 'host': VARCHAR, 'rank': BIGINT}
);
CREATE OR REPLACE TEMP VIEW runs AS SELECT * FROM fleet_table('runs');
CREATE OR REPLACE TEMP VIEW events AS SELECT * FROM fleet_table('events');
CREATE OR REPLACE TEMP VIEW samples AS SELECT * FROM fleet_table('samples');
CREATE OR REPLACE TEMP VIEW stacks AS SELECT * FROM fleet_table('stacks');
