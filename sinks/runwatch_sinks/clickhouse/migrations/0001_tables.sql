-- Tables are private, and their names begin with an underscore. Rows are replaced by key, so writing one twice is
-- harmless. All the rows of a run have one `minute` (since the epoch), so all the versions of a row share a partition.
-- Sorted by it, new parts hardly overlap old ones, so FINAL has little to merge and an index on a time has its effect.
-- `stored_us` is what `runwatch tail` follows.
--
-- Merged parts are synced to disk, which lets the parts that they replace go at once rather than in eight minutes.

-- The only table that is searched by a run id alone. Trace ids are random, so it is narrow and has small granules.
CREATE TABLE IF NOT EXISTS _run_minutes
(
    run_id String CODEC(ZSTD(1)),
    minute UInt32 CODEC(ZSTD(1)),
    INDEX by_id run_id TYPE bloom_filter(0.001) GRANULARITY 1
)
ENGINE = ReplacingMergeTree
ORDER BY run_id
SETTINGS index_granularity = 512, old_parts_lifetime = 1, cleanup_delay_period = 2, cleanup_delay_period_random_add = 1,
    max_cleanup_delay_period = 5, min_compressed_bytes_to_fsync_after_merge = 1;

CREATE TABLE IF NOT EXISTS _runs
(
    run_id String CODEC(ZSTD(1)),
    minute UInt32 CODEC(ZSTD(1)),
    day UInt16 MATERIALIZED intDiv(minute, 1440) CODEC(ZSTD(1)),
    revision Int64 CODEC(ZSTD(1)),
    partition UInt16 CODEC(ZSTD(1)),
    status LowCardinality(String),
    watched Bool,
    silent Bool,
    imported Bool,
    heartbeat_s Nullable(Float64),
    first_us Int64 CODEC(ZSTD(1)),
    last_us Int64 CODEC(ZSTD(1)),
    agent LowCardinality(String),
    started_us Int64 CODEC(ZSTD(1)),
    ended_us Nullable(Int64) CODEC(ZSTD(1)),
    span_count UInt64,
    llm_calls UInt64,
    llm_errors UInt64,
    tool_calls UInt64,
    tool_errors UInt64,
    input_tokens UInt64,
    output_tokens UInt64,
    cache_read_tokens UInt64,
    cache_write_tokens UInt64,
    cost_usd Nullable(Decimal(38, 12)),
    unpriced_calls UInt64,
    model_costs Map(LowCardinality(String), Nullable(Decimal(38, 12))) CODEC(ZSTD(1)),
    failed_span_id String,
    failed_step String,
    failed_in String,
    error_type LowCardinality(String),
    error_class LowCardinality(String),
    error_message String CODEC(ZSTD(1)),
    session_id String CODEC(ZSTD(1)),
    user_id String CODEC(ZSTD(1)),
    environment LowCardinality(String),
    version LowCardinality(String),
    labels Map(String, String) CODEC(ZSTD(1)),
    attributes Map(String, String) CODEC(ZSTD(1)),
    stored_us Int64 MATERIALIZED toUnixTimestamp64Micro(now64(6)) CODEC(ZSTD(1)),
    INDEX by_stored stored_us TYPE minmax GRANULARITY 1,
    INDEX by_start fromUnixTimestamp64Micro(started_us, 'UTC') TYPE minmax GRANULARITY 1,
    INDEX by_last last_us TYPE minmax GRANULARITY 1,
    INDEX by_watched watched TYPE minmax GRANULARITY 1,
    INDEX by_run run_id TYPE bloom_filter(0.001) GRANULARITY 1
)
ENGINE = ReplacingMergeTree(revision)
PARTITION BY day
ORDER BY (minute, run_id)
SETTINGS index_granularity = 1024, old_parts_lifetime = 1, cleanup_delay_period = 2, cleanup_delay_period_random_add = 1,
    max_cleanup_delay_period = 5, min_compressed_bytes_to_fsync_after_merge = 1;

-- Sorting by run puts a growing conversation's prompts side by side, where ZSTD stores the common part once.
CREATE TABLE IF NOT EXISTS _spans
(
    run_id String CODEC(ZSTD(1)),
    minute UInt32 CODEC(ZSTD(1)),
    day UInt16 MATERIALIZED intDiv(minute, 1440) CODEC(ZSTD(1)),
    span_id String CODEC(ZSTD(1)),
    revision UInt64 CODEC(ZSTD(1)),
    position Int64 CODEC(Delta, ZSTD(1)),
    name LowCardinality(String),
    kind LowCardinality(String),
    status LowCardinality(String),
    started_us Int64 CODEC(Delta, ZSTD(1)),
    ended_us Nullable(Int64) CODEC(ZSTD(1)),
    parent_id String CODEC(ZSTD(1)),
    remote_parent Bool,
    entry Bool,
    hides_errors Bool,
    imported Bool,
    source LowCardinality(String),
    call_id String CODEC(ZSTD(1)),
    agent LowCardinality(String),
    service LowCardinality(String),
    session_id String CODEC(ZSTD(1)),
    user_id String CODEC(ZSTD(1)),
    environment LowCardinality(String),
    version LowCardinality(String),
    labels Map(String, String) CODEC(ZSTD(1)),
    plan Array(String) CODEC(ZSTD(1)),
    budget_usd Nullable(Float64),
    error_type LowCardinality(String),
    error_class LowCardinality(String),
    error_message String CODEC(ZSTD(1)),
    cause_id String,
    provider LowCardinality(String),
    model LowCardinality(String),
    input_tokens Nullable(UInt64) CODEC(ZSTD(1)),
    output_tokens Nullable(UInt64) CODEC(ZSTD(1)),
    cache_read_tokens Nullable(UInt64) CODEC(ZSTD(1)),
    cache_write_tokens Nullable(UInt64) CODEC(ZSTD(1)),
    reasoning_tokens Nullable(UInt64) CODEC(ZSTD(1)),
    cost_usd Nullable(Decimal(38, 12)) CODEC(ZSTD(1)),
    cost_status LowCardinality(String),
    first_token_ms Nullable(Float64) CODEC(ZSTD(1)),
    has_input Bool,
    input_digest UInt32 CODEC(ZSTD(1)),
    reply_is_cut Bool,
    fingerprint UInt64 CODEC(ZSTD(1)),
    conversation UInt64 CODEC(ZSTD(1)),
    prompt_chars UInt32 CODEC(ZSTD(1)),
    input String CODEC(ZSTD(1)),
    output String CODEC(ZSTD(1)),
    params String CODEC(ZSTD(1)),
    traceback String CODEC(ZSTD(1)),
    attributes Map(String, String) CODEC(ZSTD(1)),
    stored_us Int64 MATERIALIZED toUnixTimestamp64Micro(now64(6)) CODEC(ZSTD(1)),
    INDEX by_stored stored_us TYPE minmax GRANULARITY 1,
    INDEX by_start fromUnixTimestamp64Micro(started_us, 'UTC') TYPE minmax GRANULARITY 1,
    INDEX by_end ended_us TYPE minmax GRANULARITY 1,
    INDEX by_position position TYPE minmax GRANULARITY 1,
    INDEX by_run run_id TYPE bloom_filter(0.001) GRANULARITY 1
)
ENGINE = ReplacingMergeTree(revision)
PARTITION BY day
ORDER BY (minute, run_id, span_id)
SETTINGS index_granularity = 2048, old_parts_lifetime = 1, cleanup_delay_period = 2, cleanup_delay_period_random_add = 1,
    max_cleanup_delay_period = 5, min_compressed_bytes_to_fsync_after_merge = 1;

-- A row for each span that has a twin: whether it is the one that counts, and the call's numbers if so.
CREATE TABLE IF NOT EXISTS _amendments
(
    run_id String CODEC(ZSTD(1)),
    minute UInt32 CODEC(ZSTD(1)),
    day UInt16 MATERIALIZED intDiv(minute, 1440) CODEC(ZSTD(1)),
    span_id String CODEC(ZSTD(1)),
    revision Int64 CODEC(ZSTD(1)),
    counted Bool,
    call_id String CODEC(ZSTD(1)),
    provider LowCardinality(String),
    model LowCardinality(String),
    input_tokens Nullable(UInt64),
    output_tokens Nullable(UInt64),
    cache_read_tokens Nullable(UInt64),
    cache_write_tokens Nullable(UInt64),
    reasoning_tokens Nullable(UInt64),
    cost_usd Nullable(Decimal(38, 12)),
    cost_status LowCardinality(String),
    first_token_ms Nullable(Float64),
    INDEX by_run run_id TYPE bloom_filter(0.001) GRANULARITY 1
)
ENGINE = ReplacingMergeTree(revision)
PARTITION BY day
ORDER BY (minute, run_id, span_id)
SETTINGS index_granularity = 2048, old_parts_lifetime = 1, cleanup_delay_period = 2, cleanup_delay_period_random_add = 1,
    max_cleanup_delay_period = 5, min_compressed_bytes_to_fsync_after_merge = 1;

CREATE TABLE IF NOT EXISTS _snapshots
(
    run_id String CODEC(ZSTD(1)),
    minute UInt32 CODEC(ZSTD(1)),
    day UInt16 MATERIALIZED intDiv(minute, 1440) CODEC(ZSTD(1)),
    span_id String CODEC(ZSTD(1)),
    time_us Int64 CODEC(Delta, ZSTD(1)),
    digest UInt32,
    name LowCardinality(String),
    state String CODEC(ZSTD(1)),
    stored_us Int64 MATERIALIZED toUnixTimestamp64Micro(now64(6)) CODEC(ZSTD(1)),
    INDEX by_stored stored_us TYPE minmax GRANULARITY 1,
    INDEX by_run run_id TYPE bloom_filter(0.001) GRANULARITY 1
)
ENGINE = ReplacingMergeTree
PARTITION BY day
ORDER BY (minute, run_id, time_us, digest)
SETTINGS index_granularity = 2048, old_parts_lifetime = 1, cleanup_delay_period = 2, cleanup_delay_period_random_add = 1,
    max_cleanup_delay_period = 5, min_compressed_bytes_to_fsync_after_merge = 1;

CREATE TABLE IF NOT EXISTS _logs
(
    run_id String CODEC(ZSTD(1)),
    minute UInt32 CODEC(ZSTD(1)),
    day UInt16 MATERIALIZED intDiv(minute, 1440) CODEC(ZSTD(1)),
    span_id String CODEC(ZSTD(1)),
    time_us Int64 CODEC(Delta, ZSTD(1)),
    digest UInt32,
    level LowCardinality(String),
    message String CODEC(ZSTD(1)),
    attributes Map(String, String) CODEC(ZSTD(1)),
    stored_us Int64 MATERIALIZED toUnixTimestamp64Micro(now64(6)) CODEC(ZSTD(1)),
    INDEX by_stored stored_us TYPE minmax GRANULARITY 1,
    INDEX by_run run_id TYPE bloom_filter(0.001) GRANULARITY 1
)
ENGINE = ReplacingMergeTree
PARTITION BY day
ORDER BY (minute, run_id, time_us, digest)
SETTINGS index_granularity = 2048, old_parts_lifetime = 1, cleanup_delay_period = 2, cleanup_delay_period_random_add = 1,
    max_cleanup_delay_period = 5, min_compressed_bytes_to_fsync_after_merge = 1;

CREATE TABLE IF NOT EXISTS _dead_letters
(
    partition UInt16,
    position Int64,
    number UInt32,
    time_us Int64,
    reason String CODEC(ZSTD(1)),
    body String CODEC(ZSTD(1))
)
ENGINE = ReplacingMergeTree
PARTITION BY toDate(fromUnixTimestamp64Micro(time_us, 'UTC'), 'UTC')
ORDER BY (time_us, partition, position, number)
SETTINGS old_parts_lifetime = 1, cleanup_delay_period = 2, cleanup_delay_period_random_add = 1,
    max_cleanup_delay_period = 5, min_compressed_bytes_to_fsync_after_merge = 1;

-- What the first migration fixed for good, such as the number of partitions.
CREATE TABLE IF NOT EXISTS _pins (name String, value UInt64) ENGINE = ReplacingMergeTree ORDER BY name;
